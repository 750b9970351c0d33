"""A recipe scaled down to the demo model and this machine's CPU, with the same roles and features."""

from math import prod
from pathlib import Path
from typing import Any

from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.quantize import quantize
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.fixtures import MODEL, drafts
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.kv_transfer import CONNECTOR
from vllm_ascend_k3.recipes.loading import validated
from vllm_ascend_k3.recipes.placement import node_count, place
from vllm_ascend_k3.recipes.schema import Recipe, Role

# Each is a process of about 1 GiB. Beyond this, tensor parallelism is given up.
MAX_RANKS = 6
SMALL = {
    "max_model_len": 4096,  # With a long GQA draft, the shortest prefix that is cached has 2,304 tokens.
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 128 << 20,
    "api_server_count": 1,
    "trust_remote_code": True,  # The stand-in's tokenizer is code, like the released one.
}
# Any other option is for a device, or names something of the cluster's.
KEPT = {
    "api_key",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enable_prompt_tokens_details",
    "language_model_only",
    "mamba_ssm_cache_dtype",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "reasoning_parser",
    "scheduling_policy",
    "seed",
    "served_model_name",
    "tokenizer_mode",
    "tool_call_parser",
}
_COUNTS = ("count", "dp", "pp", "tp")
# Uneven, as real ones are. The first stage has the MLA layer, and the last has the draft's.
_PARTITION = [3, 1]
_DRAFTS = {"gqa": drafts.DSPARK_GQA, "mla": drafts.DSPARK_MLA, "mla-block5": drafts.DSPARK_MLA}


def scaled_down(recipe: Recipe, folder: Path) -> Recipe:
    """Every count above two becomes two. The checkpoint is written to `folder`."""
    roles = {kind: _small_role(role) for kind, role in recipe.roles.items()}
    if sum(prod(role[name] for name in _COUNTS) for role in roles.values()) > MAX_RANKS:
        roles = {kind: role | {"tp": 1} for kind, role in roles.items()}
    # If servers span nodes, each engine or stage gets a node, and so a command, of its own.
    spans = any(len(server.shares) > 1 for server in place(recipe))
    room = max(x["tp"] * (x["pp"] if x["dp"] > 1 else 1) for x in roles.values()) if spans else None
    tree: dict[str, Any] = recipe.model_dump(
        include={"summary", "draft", "connector", "store", "router"},
        exclude={"connector": {"name"}, "store": {"backend"}},
        exclude_none=True,
    ) | {
        "chip": "host",
        "model": {"path": str(_checkpoint(recipe, folder)), "format": recipe.model.format},
        "roles": roles,
        "cluster": {"npus_per_node": room},
    }
    if draft := recipe.draft:
        tree["draft"]["options"] = {name: x for name, x in draft.options.items() if "prompt_lookup" in name}
        if draft.is_dspark:
            tree["draft"]["path"] = str(_DRAFTS[draft.kind])
    tree["cluster"]["addresses"] = [LOOPBACK] * node_count(validated(tree))
    return validated(tree)


def left_out(recipe: Recipe) -> list[str]:
    """The options and the fields that the scaled-down recipe goes without."""
    given = {name for role in recipe.roles.values() for name in role.options.given()}
    fields = {
        "dcp": any(role.dcp > 1 for role in recipe.roles.values()),
        "connector.name": recipe.connector.name != CONNECTOR,
        "store.backend": recipe.store and recipe.store.backend != "mooncake",
    }
    return [*(name for name, is_set in fields.items() if is_set), *sorted(given - KEPT - SMALL.keys())]


def _small_role(role: Role) -> dict[str, Any]:
    options = {name: value for name, value in role.options.given().items() if name in KEPT}
    counts = {name: min(getattr(role, name), 2) for name in _COUNTS}
    switches = role.model_dump(include={"expert_parallel", "external_lb"})
    partition = {"pp_layer_partition": _PARTITION} if role.pp > 1 else {}
    return counts | switches | partition | {"options": options | SMALL}


def _checkpoint(recipe: Recipe, folder: Path) -> Path:
    text = MODEL
    if recipe.draft and recipe.draft.kind == "mtp":
        text = drafts.with_mtp(text, folder / "with-mtp")
    source = Checkpoint(write_multimodal_checkpoint(folder / "with-tower", text))
    quantize(source, out := folder / "tiny-k3", recipe.model.format, recipe.model.quarot, lambda *_: None)
    return out
