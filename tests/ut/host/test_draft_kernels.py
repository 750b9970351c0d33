"""The replacements that speculation needs, against vLLM's kernels in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch
from vllm.models.kimi_k3.common import mtp
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.spec_decode import rejection_sampler, rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.dflash import speculator as dflash
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as autoregressive

from tests.support.step_inputs import CPU, REQUESTS, VOCAB, bounds, ints, random_ints
from vllm_ascend_k3.platforms.host.kernels.verify import accept_drafts

K, MAX_LENGTH, TOKENS = 3, 24, 40


def target_step():
    """A verified decode, one that ends at the model's length, and an unfinished prompt."""
    lengths, starts = [4, 4, 6], [5, 20, 2]
    batch = SimpleNamespace(
        num_reqs=3,
        idx_mapping=torch.tensor([4, 0, 2]),
        query_start_loc=bounds(*lengths),
        num_scheduled_tokens=ints(*lengths).numpy(),
        seq_lens=ints(*lengths) + ints(*starts),
        input_ids=random_ints(VOCAB, sum(lengths)),
        positions=torch.cat([torch.arange(n) + start for n, start in zip(lengths, starts, strict=True)]),
    )
    newest = random_ints(VOCAB, REQUESTS, 1, dtype=torch.int64), random_ints(VOCAB, 1, REQUESTS)
    return batch, ints(2, 4, 0), ints(2, 0, 0), *newest


def stale_buffers():
    buffers = input_batch.InputBuffers(REQUESTS, TOKENS, CPU)
    tensors = [value.fill_(1) for value in vars(buffers).values() if torch.is_tensor(value)]
    return buffers, tensors


def test_greedy_verification(compare):
    def scenario():
        requests, starts = torch.tensor([3, 1, 5, 0]), bounds(4, 1, 4, 3)
        rows, places = input_batch.expand_idx_mapping(requests, 12, starts, K + 1)
        logits = torch.randn(12, VOCAB)
        inputs = logits.argmax(1).roll(1).int()
        inputs[7] ^= 1
        prompts = ints(10, 0, 0, 0, 0, 0)  # The last row's drafts are placeholders.
        drafts, pos = rejection_sampler.gather_draft_sampled(
            inputs, torch.arange(12), torch.arange(12), rows, places, prompts
        )
        settings = torch.zeros(REQUESTS), torch.zeros(REQUESTS).long(), K
        sampled, counts = rejection_sampler_utils.rejection_sample(
            logits, None, drafts, starts, pos, requests, rows, places, *settings
        )
        assert counts.tolist() == [4, 1, 2, 1]
        flat = torch.zeros(12).long()
        rejection_sampler._flatten_sampled_kernel[(4,)](flat, sampled, K + 1, counts, starts, num_warps=1)
        return rows, places, drafts, pos, counts, flat

    compare(scenario)


def test_a_draft_does_not_change_the_distribution():
    n, probabilities = 4000, torch.tensor([0.6, 0.3, 0.1])
    requests = torch.zeros(2 * n).long()
    sampled, counts = accept_drafts(
        probabilities.log().expand(2 * n, -1), None, torch.ones(2 * n).int(), 2 * torch.arange(n + 1),
        torch.arange(2 * n), requests[:n], requests, None, torch.ones(1), ints(3), 1,
    )  # fmt: skip
    torch.testing.assert_close(sampled[:, 0].bincount() / n, probabilities, rtol=0, atol=0.03)
    assert torch.equal(counts == 2, sampled[:, 0] == 1)


def test_ngram_drafts(compare):
    def scenario():
        drafts = SimpleNamespace(prompt_lookup_min=2, prompt_lookup_max=4, num_speculative_tokens=K)
        config = SimpleNamespace(
            speculative_config=drafts,
            scheduler_config=SimpleNamespace(max_num_seqs=REQUESTS),
            model_config=SimpleNamespace(max_model_len=MAX_LENGTH),
        )
        texts, lengths = random_ints(3, REQUESTS, MAX_LENGTH), ints(24, 1, 9, 2, 17, 20)
        requests = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=texts), total_len=SimpleNamespace(gpu=lengths)
        )
        batch = SimpleNamespace(num_reqs=REQUESTS, idx_mapping=torch.tensor([5, 4, 3, 2, 1, 0]))
        sampled, last = ints(0, 1, 1, 2, 1, 4), torch.arange(REQUESTS)[:, None] + 50
        return NgramGPUSpeculator(config, CPU, requests).propose(
            batch, *[None] * 4, sampled, None, last, *[None] * 3
        )

    compare(scenario)


def test_mtp_inputs(compare):
    def scenario():
        (batch, sampled, rejected, *newest), (buffers, tensors) = target_step(), stale_buffers()
        last_rows, step, keys = torch.ones(REQUESTS).long(), torch.tensor(2), torch.arange(REQUESTS)
        autoregressive.prepare_prefill_inputs(
            last_rows, step, buffers, batch, sampled, rejected, *newest, REQUESTS
        )
        seen = [[x.clone() for x in (*tensors, step)]]

        drafts, hidden = random_ints(VOCAB, REQUESTS, K, dtype=torch.int64), torch.zeros(REQUESTS, 5)
        buffers.positions[:3] = batch.seq_lens - rejected - 1
        autoregressive._prepare_decode_inputs_kernel[(4,)](
            drafts[:3, 0], K, batch.seq_lens, rejected, buffers.input_ids, buffers.positions, keys,
            buffers.query_start_loc, buffers.seq_lens, MAX_LENGTH, REQUESTS,
            BLOCK_SIZE=8, ADVANCE_DRAFT_POSITIONS=True,
        )  # fmt: skip
        for index in (1, 2):
            seen.append([x.clone() for x in tensors])
            new = random_ints(VOCAB, 3, dtype=torch.int64), torch.tensor(index), torch.randn(3, 5)
            autoregressive.update_draft_inputs(
                *new, drafts, hidden, buffers, keys, 3, torch.tensor(MAX_LENGTH), K
            )
        joined = mtp.fused_mtp_input(torch.tensor([4, 0, 1]), *torch.randn(2, 3, 5), *torch.randn(2, 5), 0.1)
        return seen, tensors, last_rows, keys, drafts, hidden, joined

    compare(scenario)


@pytest.mark.parametrize("from_anchor", [True, False])
def test_dspark_inputs(compare, from_anchor):
    def scenario():
        (batch, *outcome), (buffers, tensors) = target_step(), stale_buffers()
        outputs = [torch.ones(size).long() for size in [TOKENS] * 3 + [REQUESTS * K] * 3]
        settings, table = [torch.zeros(REQUESTS), torch.zeros(REQUESTS).long()], random_ints(5, REQUESTS, 6)
        target_settings = torch.rand(REQUESTS), torch.arange(REQUESTS)
        dflash.prepare_dflash_inputs(
            buffers, *outputs, *settings, batch, *outcome, *target_settings, table,
            4, 4, 0, 1, 1, 66, K + (not from_anchor), K, REQUESTS, TOKENS, MAX_LENGTH, from_anchor, 3,
        )  # fmt: skip
        return tensors, outputs, settings

    compare(scenario)
