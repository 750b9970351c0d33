"""A step's metadata, through vLLM's own loop over the cache groups."""

from types import SimpleNamespace

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridAttnMetadata
from vllm.v1.worker.utils import AttentionGroup

from tests.support.ops.kda_case import int32
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.platforms.host.models.kda_metadata import KdaBackend


def test_all_groups_share_one_plan_and_have_their_own_slots(host_platform):
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    config = EngineArgs(
        str(MODEL), skip_tokenizer_init=True, speculative_config=drafts
    ).create_engine_config()
    spec = MambaSpec(block_size=16, shapes=((1,),), dtypes=(torch.float32,))
    groups = [[AttentionGroup(KdaBackend, [f"a{i}", f"b{i}"], spec, i)] for i in range(2)]
    for (group,) in groups:
        group.create_metadata_builders(config, torch.device("cpu"))
    # A decode with drafts, a prompt of one token, a decode without drafts, and a prompt's second chunk.
    offsets, lengths = int32([0, 3, 4, 5, 15]), int32([18, 1, 16, 26])
    kinds = MambaHybridAttnMetadata(
        torch.tensor([False, True, False, True]), int32([2, 1, 3, 1]), int32([2, -1, 0, -1])
    )
    tables = [torch.arange(1, 17).int().view(4, 4) + 100 * i for i in range(2)]
    built = build_attn_metadata(
        groups, 4, 15, offsets, offsets, 10, lengths, 26, tables, torch.zeros(2, 15).long(),
        SimpleNamespace(kv_cache_groups=groups), lengths, model_specific_attn_metadata=kinds,
    )  # fmt: skip

    assert built["a0"] is built["b0"] and built["a0"].plan is built["a1"].plan
    step = built["b1"].step
    assert (step.decode_end, step.prefill_start) == (5, 3)
    assert step.decodes.slots.tolist() == [[102, 103, 104], [0, 0, 0], [109, 110, 111]]
    assert step.decodes.accepted.tolist() == [2, 1, 3]
    assert (step.prefills.cu_seqlens.tolist(), step.prefills.slots.tolist()) == ([0, 1, 2, 12], [105, 0, 114])
    assert step.prefills.has_initial_state.tolist() == [False, True, True]
