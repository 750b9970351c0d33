"""Each replacement against the kernel that it replaces, run in Triton's interpreter.

Both are reached through vLLM's own callers, so a changed name or argument fails here.
"""

import pytest
import torch
from vllm.model_executor.layers.rotary_embedding import packed_qk_rope
from vllm.v1.worker import utils
from vllm.v1.worker.gpu import input_batch, structured_outputs
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.sample import gumbel, logprob, min_p, penalties, prompt_logprob

from tests.support.step_inputs import CPU, REQUESTS, VOCAB, bounds, ints, random_ints
from vllm_ascend_k3.platforms.host.kernels import REPLACEMENTS


def test_a_step_s_tokens(compare):
    def scenario():
        # A decode, a decode with drafts, a prompt's end, its middle, and a last token with drafts.
        rows, starts, logits = torch.tensor([4, 0, 5, 2, 1]), bounds(1, 3, 4, 5, 3), bounds(1, 3, 1, 1, 3)
        computed, prompt = ints(9, 6, 3, 0, 12, 7), ints(4, 7, 9, 0, 12, 11)
        tokens, last = random_ints(VOCAB, REQUESTS, 24), random_ints(VOCAB, REQUESTS, 1, dtype=torch.int64)
        drafts, ahead = random_ints(VOCAB, REQUESTS, 2, dtype=torch.int64), random_ints(VOCAB, 2, REQUESTS)
        ids, positions, lengths = random_ints(VOCAB, 20), torch.arange(20), random_ints(9, REQUESTS)

        input_batch.prepare_prefill_inputs(ids, ahead, rows, starts, tokens, prompt, computed)
        input_batch.prepare_pos_seq_lens(rows, starts, computed, positions, lengths)
        chosen = input_batch.combine_sampled_and_draft_tokens(
            ids, rows, last, starts, lengths, prompt, drafts, logits, 9
        )
        targets = prompt_logprob.get_prompt_logprobs_token_ids(16, starts, rows, computed, tokens)
        counts = input_batch.get_num_sampled_and_rejected(ints(1, 2, 1, 1, 3), lengths, logits, rows, prompt)

        rows[2] = -1
        total, bins = prompt + 1, random_ints(3, REQUESTS, VOCAB)
        sampled, new_drafts = (random_ints(VOCAB, 5, n, dtype=torch.int64) for n in (3, 2))
        input_batch.post_update(
            rows, computed, last, bins, sampled, *counts, starts, tokens, total, new_drafts, drafts
        )
        inputs = ids, ahead, positions, lengths, chosen, targets
        return inputs, counts, computed, last, bins, tokens, total, drafts

    compare(scenario)


def test_block_tables_and_slots(compare):
    def scenario():
        tables = BlockTables(
            [4, 8, 8], REQUESTS, 16, [6, 3, 3], CPU, slot_mapping_enabled=[True, False, True]
        )
        for overwrite, requests in ((True, [3, 0, 5]), (False, [5, 3])):
            for request in requests:
                blocks = tuple(random_ints(10_000, n).tolist() for n in (2, 1, 1))
                tables.append_block_ids(request, blocks, overwrite)
            tables.apply_staged_writes()
        tables.gather_block_tables(torch.tensor([0, 3, 5]), 3)
        gathered = tables.gather_block_tables(torch.tensor([5, 3]), 4)
        positions = torch.tensor([15, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0])
        return gathered, tables.compute_slot_mappings(
            torch.tensor([5, 3, -1]), bounds(1, 8, 1), positions, 12
        )

    compare(scenario)


def test_blocks_behind_a_sliding_window(compare):
    def scenario():
        tables = BlockTables([4, 4, 8, 4], REQUESTS, 16, [6] * 4, CPU, sliding_window_reach=[0, 1, 7, 99])
        for request in range(REQUESTS):
            tables.append_block_ids(request, tuple((random_ints(99, 4, 6) + 1).tolist()), True)
        tables.apply_staged_writes()
        computed = ints(0, 4, 5, 14, 15, 23)
        gathered = tables.gather_block_tables(torch.arange(6).flip(0), 6, num_computed_tokens=computed)
        assert [int((table == 0).sum()) for table in gathered] == [0, 12, 3, 0]
        return gathered

    compare(scenario)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_staged_writes(compare, dtype):
    def scenario():
        matrix, vector = StagedWriteTensor((4, 9), dtype, CPU), StagedWriteTensor(4, dtype, CPU)
        matrix.stage_write(3, 2, random_ints(99, 7).tolist())
        matrix.stage_write(0, 0, [5])
        vector.stage_write_elem(2, 8)
        matrix.apply_write()
        vector.apply_write()
        return matrix.gpu, vector.gpu

    compare(scenario)


def test_zeroing_pages(compare):
    def scenario():
        pages = random_ints(99, 2, 5, 12) + 1
        addresses = torch.tensor([layer.data_ptr() for layer in pages], dtype=torch.uint64)
        segments = addresses, torch.tensor([12, 12]), torch.tensor([12, 7])
        utils._zero_kv_blocks_kernel[(2, 2, 1)](*segments, torch.tensor([4, 1]), BLOCK_SIZE=16)
        return pages

    compare(scenario)


def test_penalties_temperature_and_min_p(compare):
    def scenario():
        tokens, in_prompt = random_ints(VOCAB, REQUESTS, 40), random_ints(99, REQUESTS, 3)
        tokens[:, 0] = 31  # A word's sign bit.
        counts, prompt = random_ints(3, REQUESTS, VOCAB), ints(9, 1, 20, 5, 5, 5)
        resumed = prompt + ints(0, 7, 15, 0, 0, 0)
        penalties.bincount(torch.tensor([2, 0, 1]), tokens, prompt, resumed, in_prompt, counts, 35)

        rows, logits = torch.tensor([1, 2, 2, 2, 0]), torch.randn(5, VOCAB)
        strengths = torch.tensor([[1, 1.5, 0.7], [0, 0.4, -0.2], [0, 0, 1.1]])
        penalties.apply_penalties(
            logits, rows, random_ints(VOCAB, 5), ints(0, 0, 1, 2, 0), *strengths, in_prompt, counts
        )
        gumbel.apply_temperature(logits, rows, torch.tensor([0, 0.5, 1.7]))
        penalised = logits.clone()
        min_p.apply_min_p(logits, rows, torch.tensor([0.2, 0, 0.05]))
        return in_prompt, counts, penalised, logits

    compare(scenario)


def test_log_probabilities_and_ranks(compare):
    def scenario():
        # In float32, as the interpreter compares bfloat16 by its bits; rounded, for ties.
        logits = torch.randn(4, VOCAB + 10).round(decimals=1)[:, :VOCAB]
        scores = logprob.compute_topk_scores(logits, 3, random_ints(VOCAB, 4, dtype=torch.int64))
        return scores.logprobs, scores.selected_token_ranks

    compare(scenario)


@pytest.mark.parametrize(("banked", "write_at"), [(0, 0), (2, -1), (2, 2)])
def test_the_attention_residual(compare, banked, write_at):
    from vllm.models.kimi_k3.amd.ops import attn_res

    def scenario():
        (running, delta), bank, weights = torch.randn(2, 3, 24), torch.randn(3, 3, 24), torch.randn(3, 24)
        bank[:, banked:] = 1e4
        return attn_res.attn_res(running, delta, bank, *weights, banked, write_at, 0.1, 0.2), running, bank

    compare(scenario, rtol=1e-4, atol=1e-5)


def test_a_grammar_s_masks(compare):
    def scenario():
        # The second request has no grammar, and the third verifies fewer tokens than it has masks.
        logits, bitmask = torch.randn(6, VOCAB), random_ints(2**32, 6, 3, dtype=torch.int64).int()
        structured_outputs._apply_grammar_bitmask_kernel[(6, 1)](
            logits, VOCAB, ints(6, 7, 8, 0, 1, 2), bounds(3, 1, 2), bitmask, 3, VOCAB, MASK_STRIDE=3
        )
        return logits

    compare(scenario)


def sample(logits, requests, temperature, seeds, positions):
    replacement = REPLACEMENTS["vllm.v1.worker.gpu.sample.gumbel.gumbel_sample"]
    return replacement(
        logits, requests, temperature, seeds, positions, apply_temperature=True, is_drafting=False
    )


def test_samples_follow_the_softmax():
    logits, n = torch.tensor([0.0, 1.0, -torch.inf, 2.0]), 4000
    draws = sample(
        logits.expand(n, -1), torch.zeros(n).long(), torch.tensor([2.0]), ints(-5), torch.arange(n)
    )
    torch.testing.assert_close(draws.bincount() / n, (logits / 2).softmax(0), rtol=0.1, atol=0)


def test_a_sample_depends_on_its_request_and_not_on_the_batch():
    torch.manual_seed(0)
    logits, requests, positions = torch.randn(40, VOCAB), torch.arange(40) % 3, torch.arange(40)
    settings, order = (torch.tensor([1.0, 0.0, 1.5]), ints(1, 2, 3)), torch.randperm(40)[:25]
    draws = sample(logits, requests, *settings, positions)
    assert torch.equal(sample(logits[order], requests[order], *settings, positions[order]), draws[order])
    assert torch.equal(draws[1::3], logits[1::3].argmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_vision_tower_s_rotation(compare, dtype):
    def scenario():
        packed = torch.randn(7, 3, 2, 12).to(dtype)
        packed_qk_rope.packed_qk_rope_(packed, torch.polar(torch.ones(7, 6), 3 * torch.randn(7, 6)))
        return packed

    compare(scenario)
