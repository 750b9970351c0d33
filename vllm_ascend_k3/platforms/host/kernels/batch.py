"""Bookkeeping of a step's tokens.

`idx_mapping` takes a row of the batch to its request's row in the runner's tables.
These few integers are handled through NumPy views, at a tenth of torch's cost a call.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def spans(idx_mapping: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each row's request, and the start and end of its share of a packed array."""
    bounds = starts.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    computed, lengths = num_computed_tokens.numpy(), prefill_len.numpy()
    lookahead = next_prefill_tokens.numpy()
    for request, start, end in spans(idx_mapping, query_start_loc):
        if computed[request] >= lengths[request]:
            continue
        tokens = all_token_ids.numpy()[request]
        stop = computed[request] + end - start
        input_ids.numpy()[start:end] = tokens[computed[request] : stop]
        ahead = tokens[stop : lengths[request]][: len(lookahead)]
        lookahead[:, request] = 0
        lookahead[: len(ahead), request] = ahead


def prepare_pos_seq_lens(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    computed, positions, lengths = num_computed_tokens.numpy(), pos.numpy(), seq_lens.numpy()
    for row, (request, start, end) in enumerate(spans(idx_mapping, query_start_loc)):
        lengths[row] = computed[request] + end - start
        positions[start:end] = np.arange(computed[request], lengths[row])
    lengths[len(idx_mapping) :] = 0


def combine_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Feed decodes their last sample and drafts; return the rows that need logits."""
    inputs, counts = input_ids.numpy(), np.diff(cu_num_logits.numpy()).tolist()
    logit_rows: list[int] = []
    for row, (request, _, end) in enumerate(spans(idx_mapping, query_start_loc)):
        count = counts[row]
        logit_rows += range(end - count, end)
        generated = seq_lens.numpy()[row] - prefill_len.numpy()[request]
        if num_new_sampled_tokens and generated >= count:
            inputs[end - count] = last_sampled_tokens.numpy().flat[request]
        if generated > 0 and (drafts := count - num_new_sampled_tokens) > 0:
            inputs[end - drafts : end] = draft_tokens.numpy()[request, :drafts]
    return torch.tensor(logit_rows, dtype=torch.int64)


def count_sampled(
    num_sampled: Tensor, seq_lens: Tensor, cu_num_logits: Tensor, idx_mapping: Tensor, prefill_len: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens sampled and rejected. An unfinished prompt has neither."""
    rows, sampled = len(idx_mapping), num_sampled.numpy()
    prompt_done = seq_lens.numpy()[:rows] >= prefill_len.numpy()[idx_mapping.numpy()]
    sampled *= prompt_done
    rejected = (np.diff(cu_num_logits.numpy()[: rows + 1]) - sampled) * prompt_done
    return num_sampled, torch.from_numpy(rejected.astype(sampled.dtype))


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Append each request's samples, and advance it past the tokens that it keeps."""
    totals, samples = total_len.numpy(), sampled_tokens.tolist()
    advance = -num_rejected.numpy()[: len(idx_mapping)]
    if query_start_loc is not None:
        advance += np.diff(query_start_loc.numpy()[: len(advance) + 1])
    for row, request in enumerate(idx_mapping.tolist()):
        if request < 0:
            continue
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[request] = draft_tokens[row]
        num_computed_tokens.numpy()[request] += advance[row]
        for token in samples[row][: num_sampled.numpy()[row]]:
            all_token_ids.numpy()[request, totals[request]] = token
            last_sampled_tokens.numpy()[request] = token
            totals[request] += 1
            if output_bin_counts is not None:
                output_bin_counts.numpy()[request, token] += 1


def next_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token after each one of the step, whose log probability a prompt reports."""
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for request, start, end in spans(idx_mapping, query_start_loc):
        following = all_token_ids[request, int(num_computed_tokens[request]) + 1 :]
        following = following[: end - start]
        targets[start : start + len(following)] = following
    return targets
