"""Sampling. Row i of `logits` belongs to the request `expanded_idx_mapping[i]`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_ascend_k3.platforms.host.kernels.launch import WithGrid

# A prompt's tokens, and those that a grammar allows, are kept as a bit set, 32 to a word.
_BIT = torch.arange(32, dtype=torch.int32)


@WithGrid
def apply_grammar_bitmask(
    grid: object,
    logits: Tensor,
    logits_stride: int,
    logits_indices: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    """A request has `MASK_STRIDE` masks, one for each token that it may verify, and may use fewer."""
    starts = cu_num_logits.tolist()
    for index, words in zip(logits_indices.tolist(), bitmask, strict=True):
        request, position = divmod(index, MASK_STRIDE)
        if (row := starts[request] + position) < starts[request + 1]:
            banned = (words[:, None] >> _BIT & 1).flatten()[:vocab_size] == 0
            logits[row].masked_fill_(banned, -torch.inf)


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    divisor = temperature[expanded_idx_mapping, None]
    logits /= divisor.where(divisor != 0, 1)


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(dim=1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -torch.inf)


def apply_top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    if k is None and p is None:
        return logits
    return apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    **options: Any,
) -> Tensor:
    """The argmax, after Gumbel noise unless the temperature is zero.

    The noise depends only on the request's seed and position, not on the batch.
    """
    if is_drafting:
        raise NotImplementedError("The host platform's drafts are greedy")
    sampled = logits.argmax(dim=1)
    for row, request in enumerate(expanded_idx_mapping.tolist()):
        if request < 0 or not (heat := float(temperature.numpy()[request])):
            continue
        stream = np.random.default_rng([int(seed[request]) % 2**64, int(pos[row])])
        scores = logits[row].double().numpy() / (heat if apply_temperature else 1)
        sampled[row] = int((scores + stream.gumbel(size=len(scores))).argmax())
    return sampled


def count_tokens(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """Start new requests' penalty tables. A resumed request already has output."""
    for request in expanded_idx_mapping.tolist():
        tokens, split = all_token_ids[request, : prefill_len[request]], prompt_len[request]
        seen = torch.zeros(prompt_bin_mask.shape[1] * len(_BIT), dtype=torch.int32)
        seen[tokens[:split]] = 1
        prompt_bin_mask[request] = (seen.view(-1, len(_BIT)) << _BIT).sum(dim=1)
        output_bin_counts[request] = tokens[split:].bincount(minlength=output_bin_counts.shape[1])


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    requests, vocab = expanded_idx_mapping, logits.shape[1]
    counts = output_bin_counts[requests, :vocab]
    for row, drafts in enumerate(expanded_local_pos.tolist()):
        for token in token_ids[row + 1 - drafts : row + 1].tolist():
            counts[row, token] += 1
    in_output = counts > 0
    in_prompt = (prompt_bin_mask[requests, :, None] >> _BIT & 1).flatten(1)[:, :vocab] > 0
    factor = repetition_penalty[requests, None].where(in_prompt | in_output, 1)
    logits *= factor.where(logits <= 0, 1 / factor)
    logits -= frequency_penalty[requests, None] * counts
    logits -= presence_penalty[requests, None] * in_output


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.log_softmax(dim=1, dtype=torch.float32).gather(1, token_ids.long())


def token_ranks(
    ranks: Tensor, logits: Tensor, logits_stride: int, token_ids: Tensor, vocab_size: int, BLOCK_SIZE: int
) -> None:
    ranks.copy_((logits >= logits.gather(1, token_ids.long().view(-1, 1))).sum(dim=1))
