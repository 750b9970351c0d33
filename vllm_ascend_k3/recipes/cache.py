"""The blocks that vLLM's cache manager would make, and how many of them a request takes.

KDA states and attention pages come from one pool. A block is just long enough for one layer's page to
hold one layer's state, and has a page for each layer of the largest group. Each group of attention layers
takes blocks as a request grows, up to a bound if it has a sliding window. Each group of KDA layers takes a
fixed number: the state, its copy at the last block boundary, and one for each draft token unless those are
replayed. Pipeline stages have the same groups and the same number of blocks, and each holds the pages of its
own layers.
"""

from math import ceil

from vllm_ascend_k3.checkpoint.headers import ITEMSIZE
from vllm_ascend_k3.checkpoint.layout import is_kda_layer, mtp_layers, size
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes.dspark import cached_numbers, is_gqa, sliding_layers
from vllm_ascend_k3.recipes.schema import Options, Recipe, RecipeError, number_with_unit
from vllm_ascend_k3.recipes.sizes import Sizes, errors_at
from vllm_ascend_k3.recipes.weights import model_dtype

# vLLM's defaults.
BLOCK_ALIGNMENT = 128
DRAFT_BLOCK_ALIGNMENT = 64
BATCHED_TOKENS = 2048
ASYNC_DEPTH = 2
# The only block that vllm-ascend's GQA attention takes.
NPU_KERNEL_BLOCK = 128


class Cache:
    def __init__(self, recipe: Recipe, kind: Kind, sizes: Sizes) -> None:
        role, draft, text, dspark = recipe.roles[kind], recipe.draft, sizes.text, sizes.dspark or {}
        options, on_host = role.options, recipe.chip == "host"
        width, drafted = ITEMSIZE[model_dtype(recipe, kind)], draft.tokens if draft else 0

        shape = text["linear_attn_config"]
        channels = shape["num_heads"] // role.tp * shape["head_dim"]
        state = channels * shape["head_dim"] * (2 if options.mamba_ssm_cache_dtype == "bfloat16" else 4)
        state += 3 * channels * (shape["short_conv_kernel_size"] - 1 + drafted) * width
        token = cached_numbers(text, role.tp) * width
        alignment = max(options.block_size or 0, BLOCK_ALIGNMENT)
        self.block_tokens = alignment * ceil(state / (alignment * token))
        page = self.block_tokens * token

        # A layer is known by its stage. Those of a draft are on the last.
        stages, last = sizes.stages(role), role.pp - 1
        stage_of = {index: stage for stage, layers in enumerate(stages) for index in layers}
        stage_of |= dict.fromkeys(mtp_layers(text) if draft and draft.kind == "mtp" else (), last)
        kda = [stage for index, stage in stage_of.items() if is_kda_layer(text, index)]
        attention = [stage for index, stage in stage_of.items() if not is_kda_layer(text, index)]
        if not kda or not attention:
            raise RecipeError("model.path", "the model must have layers of KDA and of MLA")

        # A draft's layers with and without a window, and the tokens in one of their blocks.
        sliding = full = self._window = 0
        self._draft_span = self.block_tokens
        if dspark:
            with errors_at("draft.path"):
                sliding, self._window = sliding_layers(dspark)
                full = size(dspark, "num_hidden_layers") - sliding
                draft_token = cached_numbers(dspark, role.tp) * width
            if on_host and is_gqa(dspark):
                self._draft_span = _span_within(page, self.block_tokens, draft_token)
            elif not full:
                self._draft_span = NPU_KERNEL_BLOCK
            page = max(page, self._draft_span * draft_token)

        self.spans: list[int] = []  # The tokens in a block, for each group that grows with a request.
        groups: list[list[int]] = []
        if dspark and not on_host and not sliding:  # vllm-ascend keeps all attention layers in one group.
            group = draft_group = len(attention := attention + [last] * full)
        elif dspark and on_host and is_gqa(dspark):  # vLLM's K3 groups the draft's layers apart.
            group, draft_group = _group_size(attention, kda), full or sliding
            groups.append([last] * full)
            self.spans += [self._draft_span] * bool(full)
        else:  # Sliding layers have no say in the size of a group.
            group = draft_group = _group_size(attention := attention + [last] * full, kda)
        self.spans += [self.block_tokens * role.dcp] * ceil(len(attention) / group)
        self._sliding_groups = ceil(sliding / draft_group)
        groups += _dealt(attention, group) + _dealt(kda, group) + _dealt([last] * sliding, draft_group)
        # Of each stage.
        self.block_bytes = [page * max(layers.count(stage) for layers in groups) for stage in range(role.pp)]
        self.hit_tokens = max(*self.spans, self._draft_span)

        # On the host a prefill also saves the state at a boundary that it passes.
        copies = options.enable_prefix_caching * (1 + on_host)
        self.state_blocks = ceil(len(kda) / group) * (1 + copies + (0 if recipe.replays(kind) else drafted))

        overlaps = (role.pp > 1 or not on_host) and options.given().get("async_scheduling") is not False
        self._steps = last + (_count(options, "async_scheduling_depth", ASYNC_DEPTH) if overlaps else 1)
        self._step_tokens, self._drafted = _count(options, "max_num_batched_tokens", BATCHED_TOKENS), drafted
        self._lookahead = drafted + (not dspark.get("sample_from_anchor", True))

    def attention_blocks(self, tokens: int) -> int:
        growing = sum(ceil(tokens / span) for span in self.spans)
        return growing + self._sliding_groups * self._window_blocks(tokens)

    def _window_blocks(self, tokens: int) -> int:
        """The lower of `DFlashSlidingWindowManager`'s two bounds. A window may start inside a block."""
        reach = self._window - 1 + self._steps * self._step_tokens + self._lookahead
        # Each step in flight holds only the end of its tokens, however many it has.
        tail = self._window + self._steps * self._drafted + self._lookahead
        whole, each = (ceil(count / self._draft_span) + 1 for count in (min(reach, tokens), tail))
        return min(whole, (self._steps + 1) * each)


def _count(options: Options, name: str, default: int) -> int:
    if type(found := number_with_unit(options.given().get(name, default))) is not int or found < 1:
        raise RecipeError(f"options.{name}", f"it must be a positive integer; got {found!r:.80}")
    return found


def _span_within(page: int, block_tokens: int, token: int) -> int:
    """vLLM cuts a GQA draft's block until it fits the page, and lengthens one that divides the page."""
    for span in range(block_tokens, 0, -DRAFT_BLOCK_ALIGNMENT):
        if block_tokens % span == 0 and span * token <= page:
            packing, rest = divmod(page, span * token)
            return span if rest else span * packing
    raise RecipeError("draft.path", f"no block of this draft fits the model's page of {page:,} bytes")


def _group_size(*kinds: list[int]) -> int:
    """vLLM pads the fewer kind up to the other where they are close, and else cuts the other into groups."""
    fewest, most = sorted(map(len, kinds))
    return most if most < 1.5 * fewest else fewest


def _dealt(layers: list[int], group: int) -> list[list[int]]:
    """vLLM deals the layers out in turn, so that each group has a like share of every stage."""
    count = ceil(len(layers) / group)
    return [layers[first::count] for first in range(count)]
