"""The bytes of weights on one NPU, by kind."""

from collections import Counter
from math import prod

from vllm_ascend_k3.deploy.recipes.schema import Recipe, RecipeError
from vllm_ascend_k3.deploy.recipes.sizes import Sizes, blaming
from vllm_ascend_k3.deploy.topology import Kind
from vllm_ascend_k3.quantization.checkpoint.headers import ITEMSIZE
from vllm_ascend_k3.quantization.layout import Config, size
from vllm_ascend_k3.quantization.manifest import Manifest
from vllm_ascend_k3.quantization.scheme import PLAIN

_VISION = ("vision_tower.", "mm_projector.")


def width_of(recipe: Recipe, kind: Kind, sizes: Sizes) -> int:
    """The bytes of a plain number."""
    asked = recipe.roles[kind].options.dtype
    return 4 if (sizes.text.get("dtype") if asked == "auto" else asked) == "float32" else 2


def weight_bytes(recipe: Recipe, kind: Kind, sizes: Sizes) -> dict[str, int]:
    role, width = recipe.roles[kind], width_of(recipe, kind, sizes)
    whole_shared = role.expert_parallel and role.options.additional_config.get("enable_shared_expert_dp")
    manifest = Manifest({}, sizes.format)
    totals: Counter[str] = Counter()
    for name, weight in sizes.weights.items():
        group, copies, ranks = "other weights", 1, role.tp
        if ".experts." in name:  # Without expert parallelism, all of a server's NPUs cut every expert.
            group, experts = "routed experts", sizes.text["num_experts"]
            copies, ranks = (experts // role.npus, 1) if role.expert_parallel else (experts, role.npus)
        elif ".shared_experts." in name and whole_shared:
            ranks = 1
        elif name.startswith(_VISION) and role.options.language_model_only:
            continue
        shape = list(weight.shape)
        if weight.split is not None:
            if shape[weight.split] % ranks and not name.endswith(("embed_tokens.weight", "head.weight")):
                raise RecipeError(f"roles.{kind}.tp", f"{ranks} NPUs cannot share {name}, which is {shape}")
            shape[weight.split] = -(-shape[weight.split] // ranks)
        if sizes.format.scheme(name.removesuffix(".weight")) is PLAIN:
            totals[group] += (
                copies * prod(shape) * (4 if ".gate." in name else width)
            )  # The router is float32.
            continue
        with blaming(f"roles.{kind}.tp"):
            fields = manifest.fields_of(name, tuple(shape)).values()
        totals[group] += copies * sum(prod(field.shape) * ITEMSIZE[field.dtypes[0]] for field in fields)
    if sizes.dspark:
        with blaming("draft.path"):
            totals["draft"] = width * _dspark_parameters(
                sizes.dspark, role.tp, rotated=bool(sizes.format.rotation)
            )
    return dict(totals)


def is_gqa(draft: Config) -> bool:
    return "kv_lora_rank" not in draft


def cached_numbers(config: Config, tp: int) -> int:
    """What one attention layer keeps of a token, on one NPU."""
    if is_gqa(config):
        return 2 * max(size(config, "num_key_value_heads") // tp, 1) * size(config, "head_dim")
    return size(config, "kv_lora_rank") + size(config, "qk_rope_head_dim")


def _dspark_parameters(draft: Config, tp: int, *, rotated: bool) -> int:
    """Its matrices. It shares the target's embedding and head, unless those are in another basis."""
    hidden, vocabulary = size(draft, "hidden_size"), size(draft, "vocab_size")
    heads = size(draft, "num_attention_heads") // tp
    layer = hidden * (cached_numbers(draft, tp) + 3 * size(draft, "intermediate_size") // tp)
    if is_gqa(draft):
        layer += 2 * hidden * heads * size(draft, "head_dim")
    else:
        nope, rope, value = (size(draft, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
        layer += size(draft, "q_lora_rank") * (hidden + heads * (nope + rope))
        layer += heads * (size(draft, "kv_lora_rank") * (nope + value) + value * hidden)
    layers = size(draft, "num_hidden_layers")
    taps = draft.get("target_layer_ids") or (draft.get("dflash_config") or {}).get("target_layer_ids")
    context = len(taps or range(layers)) * hidden * hidden // (1 if is_gqa(draft) else tp)
    markov = 2 * vocabulary * size(draft, "markov_rank")
    return layers * layer + context + markov + rotated * 2 * vocabulary * hidden // tp
