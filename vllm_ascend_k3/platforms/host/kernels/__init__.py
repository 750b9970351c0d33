"""CPU forms of the Triton kernels that vLLM runs for an ordinary request.

Triton's interpreter takes milliseconds a launch, and a step has a dozen launches. It
still runs the kernels that are not listed here, and the tests compare each replacement
with it. Where vLLM wraps a kernel in a function of tensors, that function is replaced.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels

from vllm_ascend_k3.layers.attn_residual import attn_res
from vllm_ascend_k3.platforms.host.kernels import batch, blocks, dspark, mtp, ngram, sampling, verify, vision

_RUNNER = "vllm.v1.worker.gpu"
_DRAFTS = f"{_RUNNER}.spec_decode"
_MTP = f"{_DRAFTS}.target_dependent_ar.speculator"

REPLACEMENTS: dict[str, Callable[..., Any]] = {
    f"{_RUNNER}.input_batch.prepare_prefill_inputs": batch.prepare_prefill_inputs,
    f"{_RUNNER}.input_batch.prepare_pos_seq_lens": batch.prepare_pos_seq_lens,
    f"{_RUNNER}.input_batch.combine_sampled_and_draft_tokens": batch.combine_tokens,
    f"{_RUNNER}.input_batch.get_num_sampled_and_rejected": batch.count_sampled,
    f"{_RUNNER}.input_batch.post_update": batch.post_update,
    f"{_RUNNER}.sample.prompt_logprob.get_prompt_logprobs_token_ids": batch.next_tokens,
    f"{_RUNNER}.buffer_utils._apply_write_kernel": blocks.apply_writes,
    f"{_RUNNER}.block_table._gather_block_tables_kernel": blocks.gather_block_tables,
    f"{_RUNNER}.block_table._compute_slot_mappings_kernel": blocks.compute_slot_mappings,
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": blocks.zero_blocks,
    f"{_RUNNER}.structured_outputs._apply_grammar_bitmask_kernel": sampling.apply_grammar_bitmask,
    f"{_RUNNER}.sample.gumbel.apply_temperature": sampling.apply_temperature,
    f"{_RUNNER}.sample.gumbel.gumbel_sample": sampling.gumbel_sample,
    f"{_RUNNER}.sample.min_p.apply_min_p": sampling.apply_min_p,
    f"{_RUNNER}.sample.penalties.bincount": sampling.count_tokens,
    f"{_RUNNER}.sample.penalties.apply_penalties": sampling.apply_penalties,
    f"{_RUNNER}.sample.logprob.compute_token_logprobs": sampling.token_logprobs,
    f"{_RUNNER}.sample.logprob._ranks_kernel": sampling.token_ranks,
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": sampling.apply_top_k_top_p,
    "vllm.models.kimi_k3.amd.ops.attn_res.attn_res": attn_res,
    "vllm.model_executor.layers.rotary_embedding.packed_qk_rope.packed_qk_rope_": vision.rotate_packed,
    f"{_RUNNER}.input_batch.expand_idx_mapping": verify.expand_rows,
    f"{_DRAFTS}.rejection_sampler.gather_draft_sampled": verify.gather_drafts,
    f"{_DRAFTS}.rejection_sampler._flatten_sampled_kernel": verify.flatten_sampled,
    f"{_DRAFTS}.rejection_sampler_utils.rejection_sample": verify.accept_drafts,
    f"{_DRAFTS}.ngram.speculator._ngram_scan_kernel": ngram.find_suffix,
    f"{_DRAFTS}.ngram.speculator._ngram_finalize_kernel": ngram.copy_continuation,
    f"{_DRAFTS}.dflash.speculator.prepare_dflash_inputs": dspark.prepare_block,
    f"{_MTP}.prepare_prefill_inputs": mtp.follow_target,
    f"{_MTP}._prepare_decode_inputs_kernel": mtp.start_decoding,
    f"{_MTP}.update_draft_inputs": mtp.keep_decoding,
    "vllm.models.kimi_k3.common.mtp.fused_mtp_input": mtp.joined_input,
}


@cache
def install() -> None:
    # The registry inspects every loaded module, which wakes their deprecated names.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        register_kernels(REPLACEMENTS)
