"""Definitions in torch of the operators of K3.1's sparse MLA, by torch_npu's pages on them."""

import torch

from tests.support.ascend.npu.attention import CAUSAL, UNMASKED, _attend, _joined, _rows, _spans
from tests.support.ascend.npu.libraries import define


@define("torch_npu.npu_lightning_indexer")
def choose_keys(*, query, key, weights, block_table, sparse_count, sparse_mode, **more):
    """The positions of each query's best keys, and then -1."""
    assert (more["layout_query"], more["layout_key"], sparse_mode) == ("TND", "PA_BSND", CAUSAL)
    chosen = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    spans, lengths = _spans(more["actual_seq_lengths_query"]), more["actual_seq_lengths_key"].tolist()
    for rows, pages, length in zip(spans, block_table, lengths, strict=False):
        keys = _rows(key, pages, 0, length)[:, 0].float()
        for row in range(rows.start, rows.stop):
            if (seen := length - (rows.stop - 1 - row)) > 0:
                scores = weights[row].float() @ (query[row].float() @ keys[:seen].T).relu()
                chosen[row, 0, : min(seen, sparse_count)] = scores.topk(min(seen, sparse_count)).indices
    return chosen, None


@define("_C_ascend.npu_sparse_flash_attention")
def attend_to_chosen(*, query, key, value, sparse_indices, query_rope, key_rope, block_table, **more):
    assert (more["layout_query"], more["layout_kv"], more["sparse_block_size"]) == ("TND", "PA_BSND", 1)
    assert value is key and not more["return_softmax_lse"]
    out, q = torch.zeros_like(query), _joined(query, query_rope)
    spans, lengths = _spans(more["actual_seq_lengths_query"]), more["actual_seq_lengths_kv"].tolist()
    for rows, pages, length in zip(spans, block_table, lengths, strict=False):
        latent, rope = (_rows(x, pages, 0, length) for x in (key, key_rope))
        for row in range(rows.start, rows.stop):
            if len(chosen := sparse_indices[row][sparse_indices[row] >= 0].long()):
                keys = _joined(latent[chosen], rope[chosen])
                out[row] = _attend(q[row, None], keys, latent[chosen], more["scale_value"], UNMASKED)[0]
    return out, None, None


@define("torch_npu.npu_scatter_nd_update_", "_C_ascend.npu_scatter_nd_update_sk")
def scatter_rows(var, indices, updates):
    """vllm-ascend passes the slots of padding, which are negative, and counts on their being left out."""
    live = (indices >= 0).all(-1)
    var[tuple(indices[live].long().T)] = updates[live]
