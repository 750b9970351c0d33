"""What one NPU holds, and how many requests fit."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from vllm_ascend_k3.checkpoint.architecture import max_positions
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes.cache import Cache
from vllm_ascend_k3.recipes.schema import AUTO, CHIPS, GIB, Recipe, RecipeError
from vllm_ascend_k3.recipes.sizes import Sizes
from vllm_ascend_k3.recipes.weights import weight_bytes

# vLLM's defaults.
UTILIZATION = 0.92
HOST_POOL = GIB


class OutOfMemoryError(RecipeError):
    """The role is valid, and its NPUs are too small for it."""


@dataclass(frozen=True)
class Stage:
    layers: int
    weights: dict[str, int]
    block_bytes: int
    blocks: int  # that it has room for


@dataclass(frozen=True)
class Fit:
    """Bytes are one NPU's, on the stage with the fewest blocks, since all stages get that number.

    Requests are one engine's, since each of its NPUs has a part of every request.
    """

    memory: int  # that vLLM may use
    weights: dict[str, int]
    reserve: int
    block_tokens: int
    block_bytes: int
    blocks: int
    hit_tokens: int  # A cached prefix is a multiple of this.
    context: int
    state_blocks: int  # of a request
    attention_blocks: int  # of a request
    stages: list[Stage]
    warning: str | None  # If `reserve` had to be cut.

    @property
    def requests(self) -> float:
        """vLLM logs this as its maximum concurrency."""
        return self.blocks / (self.state_blocks + self.attention_blocks)


def fit(recipe: Recipe, kind: Kind, sizes: Sizes, context: int | None = None) -> Fit:
    """At `context` tokens a request, by default the longest. Raises unless the role could start."""
    role, options = recipe.roles[kind], recipe.roles[kind].options
    longest = max(options.max_model_len or 0, 0) or max_positions(sizes.text)
    if context and context > longest:
        raise RecipeError(
            "--context", f"{recipe.field_of(kind, 'max_model_len')} is {longest:,}; got {context:,}"
        )

    memory = CHIPS[recipe.chip].memory
    if not (pool := options.kv_cache_memory_bytes or (recipe.chip == "host") * HOST_POOL):
        memory = int(memory * (options.gpu_memory_utilization or UTILIZATION))
    weights = [weight_bytes(recipe, kind, sizes, stage) for stage in range(role.pp)]
    left = [memory - sum(held.values()) for held in weights]
    cache = Cache(recipe, kind, sizes)
    needed = cache.state_blocks + cache.attention_blocks(1 if options.max_model_len == AUTO else longest)

    # One block is never handed out.
    spare = min(x - (pool or (needed + 1) * size) for x, size in zip(left, cache.block_bytes, strict=True))
    reserve, warning = round(recipe.cluster.reserve_gib * GIB), None
    if 0 < spare < reserve and "reserve_gib" not in recipe.cluster.model_fields_set:
        warning = (
            f"roles.{kind} fits only if activations, graphs and buffers take at most {spare / GIB:.1f} GiB "
            f"of each NPU. The default cluster.reserve_gib of {reserve / GIB:g} is a guess, so it may start"
        )
        reserve = spare
    _check_weights(recipe, kind, memory, memory - min(left), reserve, pool)

    stages = [
        Stage(len(layers), held, size, (pool or room - reserve) // size)
        for layers, held, room, size in zip(sizes.stages(role), weights, left, cache.block_bytes, strict=True)
    ]
    tightest = min(stages, key=lambda stage: stage.blocks)
    blocks, block_bytes = tightest.blocks, tightest.block_bytes
    if needed >= blocks:
        takes, has = (count * block_bytes / GIB for count in (needed, max(blocks - 1, 0)))
        raise OutOfMemoryError(
            recipe.field_of(kind, "max_model_len"),
            f"a request of {longest:,} tokens takes {takes:.2f} GiB on each NPU of roles.{kind}, whose cache "
            f"has {has:.2f} GiB",
        )
    if options.max_model_len == AUTO:
        longest = bisect_left(range(1, longest + 1), blocks - cache.state_blocks, key=cache.attention_blocks)
    context = context or longest
    layout = cache.block_tokens, block_bytes, blocks, cache.hit_tokens
    request = context, cache.state_blocks, cache.attention_blocks(context)
    return Fit(memory, tightest.weights, reserve, *layout, *request, stages, warning)


def requests_without_draft(recipe: Recipe, kind: Kind, sizes: Sizes, found: Fit) -> float | None:
    """What `found.requests` would be, with the same reserve and length. None if there is no draft."""
    if recipe.draft is None:
        return None
    role = recipe.roles[kind]
    options = role.options.model_copy(update={"max_model_len": found.context})
    changes = {
        "draft": None,
        "roles": {kind: role.model_copy(update={"options": options})},
        "cluster": recipe.cluster.model_copy(update={"reserve_gib": found.reserve / GIB}),
    }
    return fit(recipe.model_copy(update=changes), kind, replace(sizes, dspark=None)).requests


def _check_weights(recipe: Recipe, kind: Kind, memory: int, held: int, reserve: int, pool: int) -> None:
    role, room = recipe.roles[kind], memory - held - reserve
    if room <= 0:
        raise OutOfMemoryError(
            f"roles.{kind}.{'pp' if role.pp > 1 else 'dp'}",
            f"the model does not fit on {role.npus} NPUs. One would hold {held / GIB:.1f} GiB of weights and "
            f"{reserve / GIB:g} of cluster.reserve_gib, in {memory / GIB:.1f} GiB",
        )
    if pool > room:
        problem = f"the weights and cluster.reserve_gib leave {room:,} bytes; got {pool:,}"
        raise OutOfMemoryError(recipe.field_of(kind, "kv_cache_memory_bytes"), problem)
