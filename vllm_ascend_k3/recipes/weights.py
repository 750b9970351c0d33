"""The bytes of weights on one NPU, by kind."""

from vllm_ascend_k3.checkpoint.footprint import ROUTED_EXPERTS, VISION, Sharding, bytes_per_rank
from vllm_ascend_k3.checkpoint.headers import ITEMSIZE
from vllm_ascend_k3.checkpoint.manifest import Manifest
from vllm_ascend_k3.checkpoint.schemes.base import FLOATS, Field
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes import dspark
from vllm_ascend_k3.recipes.schema import Recipe
from vllm_ascend_k3.recipes.sizes import Sizes, errors_at


def model_dtype(recipe: Recipe, kind: Kind) -> str:
    """With `auto`, vLLM takes a dtype of two bytes, also for a float32 checkpoint."""
    return "float32" if recipe.roles[kind].options.dtype == "float32" else "bfloat16"


def weight_bytes(recipe: Recipe, kind: Kind, sizes: Sizes) -> dict[str, int]:
    role, dtype = recipe.roles[kind], model_dtype(recipe, kind)

    def loaded_dtype(name: str, field: Field) -> str:
        if ".gate." in name:  # The router.
            return "float32"
        return dtype if field.dtypes == FLOATS else field.dtypes[0]

    whole_shared = role.expert_parallel and role.options.additional_config.get("enable_shared_expert_dp")
    # Without expert parallelism, all of a server's NPUs cut every expert.
    ep, expert_tp = (role.npus, 1) if role.expert_parallel else (1, role.npus)
    sharding = Sharding(role.tp, ep, expert_tp, shared_expert_tp=1 if whole_shared else role.tp)
    with errors_at("model.path"):
        manifest = Manifest(sizes.weights, sizes.format)
    with errors_at(f"roles.{kind}.tp"):
        groups = bytes_per_rank(manifest, sizes.text["num_experts"], sharding, loaded_dtype)
    if role.options.language_model_only:
        groups.pop(VISION, None)
    routed = groups.pop(ROUTED_EXPERTS, 0)
    totals = {"other weights": sum(groups.values()), ROUTED_EXPERTS: routed}
    if sizes.dspark:
        with errors_at("draft.path"):
            count = dspark.parameters(sizes.dspark, role.tp, rotated=bool(sizes.format.rotation))
        # The weights of a quantised draft are counted as if they were plain.
        totals["draft (at most)" if sizes.dspark.get("quantization_config") else "draft"] = (
            count * ITEMSIZE[dtype]
        )
    return totals
