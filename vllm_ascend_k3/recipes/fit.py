"""What one NPU holds, and how many requests fit."""

from bisect import bisect_left
from dataclasses import dataclass

from vllm_ascend_k3.checkpoint.architecture import max_positions
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes.cache import Cache
from vllm_ascend_k3.recipes.schema import AUTO, CHIPS, GIB, Recipe, RecipeError
from vllm_ascend_k3.recipes.sizes import Sizes
from vllm_ascend_k3.recipes.weights import weight_bytes

# vLLM's defaults.
UTILIZATION = 0.92
HOST_POOL = GIB


@dataclass(frozen=True)
class Fit:
    """Bytes are one NPU's. Requests are one engine's, since each of its NPUs has a part of every request."""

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

    @property
    def requests(self) -> float:
        """vLLM logs this as its maximum concurrency."""
        return self.blocks / (self.state_blocks + self.attention_blocks)


def fit(recipe: Recipe, kind: Kind, sizes: Sizes, context: int | None = None) -> Fit:
    """At `context` tokens a request, by default the longest. Raises unless the role could start."""
    role, at = recipe.roles[kind], f"roles.{kind}"
    options = role.options
    longest = max(options.max_model_len or 0, 0) or max_positions(sizes.text)
    if context and context > longest:
        raise RecipeError(
            "--context", f"{recipe.field_of(kind, 'max_model_len')} is {longest:,}; got {context:,}"
        )

    weights = weight_bytes(recipe, kind, sizes)
    held, reserve = sum(weights.values()), round(recipe.cluster.reserve_gib * GIB)
    memory = CHIPS[recipe.chip].memory
    if not (pool := options.kv_cache_memory_bytes or (recipe.chip == "host") * HOST_POOL):
        memory = int(memory * (options.gpu_memory_utilization or UTILIZATION))
    room = memory - held - reserve
    if room <= 0:
        raise RecipeError(
            f"{at}.dp",
            f"the model does not fit on {role.npus} NPUs. Each would hold {held / GIB:.1f} GiB of weights "
            f"and {reserve / GIB:g} of cluster.reserve_gib, in {memory / GIB:.1f} GiB. Raise dp or tp, or "
            "serve a reduced checkpoint (model.experts, model.layers)",
        )
    if pool > room:
        problem = f"the weights and cluster.reserve_gib leave {room:,} bytes; got {pool:,}"
        raise RecipeError(recipe.field_of(kind, "kv_cache_memory_bytes"), problem)

    cache = Cache(recipe, kind, sizes)
    blocks = (pool or room) // cache.block_bytes
    if options.max_model_len == AUTO:
        free = blocks - cache.state_blocks
        longest = bisect_left(range(1, longest + 1), free, key=cache.attention_blocks) or 1
    # One block is never handed out.
    if (needed := cache.state_blocks + cache.attention_blocks(longest)) >= blocks:
        takes, has = (count * cache.block_bytes / GIB for count in (needed, max(blocks - 1, 0)))
        raise RecipeError(
            recipe.field_of(kind, "max_model_len"),
            f"a request of {longest:,} tokens takes {takes:.2f} GiB on each NPU of {at}, whose cache has "
            f"{has:.2f} GiB. Lower it, or raise dp",
        )
    context = context or longest
    layout = cache.block_tokens, cache.block_bytes, blocks, cache.hit_tokens
    return Fit(
        memory, weights, reserve, *layout, context, cache.state_blocks, cache.attention_blocks(context)
    )
