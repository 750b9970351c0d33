"""Small calls that between them reach every synchronisation call, and give each a reason to be there.

A new operator needs no entry here: its test file, tests/ut/ops/test_<operator>.py, lists `MUTATION_CASES`.
"""

from functools import partial

import torch

from tests.support.ops import conv_case, prolog_case
from tests.support.ops.decode_case import Layer
from tests.support.ops.kda_case import Case, int32, offsets
from tests.support.ops.situ_case import K3, accumulators, activations
from vllm_ascend_k3 import ops


def swap(*shape):
    return partial(ops.npu_kda_layout_swap12, torch.randn(shape))


def gate_cumsum(lengths, heads, form, unused=0):
    case = Case.random(sum(lengths) + unused, heads, form)
    options = {
        name: value for name, value in case.options.items() if "l2norm" not in name and "beta" not in name
    }
    return partial(ops.npu_kda_gate_cumsum, case.g, 64, cu_seqlens=offsets(lengths), layout="TND", **options)


def kda(
    operator,
    lengths,
    heads,
    form="bounded",
    *,
    slots=None,
    state=torch.float32,
    activates=True,
    resumes=None,
    norm=False,
    conv=False,
    **shape,
):
    case = Case.random(sum(lengths), heads, form, **shape)
    case.activates = activates
    if not activates:
        case.beta = case.beta.float()
    pool, slots = case.states(len(lengths), state), int32(slots or range(len(lengths)))
    options = {} if resumes is None else {"has_initial_state": torch.tensor(resumes)}
    if norm:
        options |= {"output_gate": torch.randn_like(case.v), "norm_weight": torch.randn(case.v.shape[-1])}
    if conv:
        _, options["conv_weight"], options["conv_pool"] = conv_case.inputs(0, 3 * heads * 128, len(lengths))
    return partial(case.through_pool, operator, pool, offsets(lengths), slots, **options)


def recurrent(slots):
    """One sequence, with a slot for each token."""
    case = Case.random(len(slots), 1)
    return partial(case.recurrent, case.states(max(slots) + 1), offsets([len(slots)]), int32([slots]))


def decode(lengths, heads, slots=None, accepted=None, **options):
    steps, count = max(lengths), len(lengths)
    layer = Layer(heads, count * steps, steps, **options)
    if slots is None:
        slots = (
            list(range(count))
            if layer.records is not None
            else torch.arange(count * steps).view(count, -1).tolist()
        )
    return partial(layer.decode, layer.project(sum(lengths) + 1), lengths, slots, accepted)


def conv(lengths, channels):
    count = len(lengths)
    x, weight, pool = conv_case.inputs(sum(lengths) + 2, channels, 2 * count)
    slots = int32([-1 if i % 5 == 4 else i for i in range(count)])
    options = dict(
        has_initial_state=torch.arange(count) % 2 == 0,
        checkpoint_offsets=int32([length // 2 for length in lengths]),
        checkpoint_indices=int32(range(count, 2 * count)),
    )
    return partial(ops.npu_causal_conv1d, x, weight, pool, offsets(lengths), slots, **options)


def situ(operator, rows, width, **options):
    return partial(operator, activations(rows, width), **options)


def dequant(counts, width):
    x, factors = accumulators(sum(counts) + 2, width, len(counts))
    return partial(ops.npu_dequant_situ_quant, x, **factors, group_index=torch.tensor(counts))


def prolog(tokens, widths=prolog_case.SMALL, *, norm=True, **options):
    arguments = prolog_case.packed(prolog_case.inputs(tokens, widths, **options))
    return partial(ops.npu_mla_prolog_v3, **arguments, query_norm_flag=norm)


CASES = {
    "kda_layout_swap12": [partial(swap, 1, 3, 2, 8), partial(swap, 330, 1, 2, 8)],
    "kda_gate_cumsum": [
        partial(gate_cumsum, [70], 1, "bounded", unused=3),
        partial(gate_cumsum, [3], 1, "softplus"),
        partial(gate_cumsum, [1, 2, 4, 16, 7] * 10, 4, "given"),
        partial(gate_cumsum, [64] * 4, 50, "bounded"),
    ],
    "recurrent_kda": [
        partial(kda, "recurrent", [2, 1], 1, slots=[1, -1]),
        partial(recurrent, [0, 1, 0]),
        partial(kda, "recurrent", [18], 1, "softplus", state=torch.bfloat16),
        partial(kda, "recurrent", [2], 1, "given", activates=False),
        partial(kda, "recurrent", [1] * 6, 24, slots=[0, -1, 2, 3, -1, 5]),
        partial(kda, "recurrent", [1] * 6, 24, "given", activates=False, state=torch.bfloat16),
    ],
    "chunk_kda_fwd": [
        partial(kda, "chunk", [130, 2], 1, slots=[0, -1]),
        partial(kda, "chunk", [64, 5], 1, "softplus", state=torch.bfloat16, resumes=[False, True]),
        partial(kda, "chunk", [70], 1, "given", activates=False, v_dim=256),
        partial(kda, "chunk", [3], 1, norm=True),
        partial(kda, "chunk", [70, 2], 1, resumes=[False, True], conv=True),
        partial(kda, "chunk", [2, 1, 3], 49, resumes=[True, False, False], norm=True, conv=True),
        partial(kda, "chunk", [2, 1, 3], 49, norm=True),  # several items for each vector core
        partial(kda, "chunk", [70, 3, 64, 1], 40, resumes=[True, False, True, False]),
        partial(kda, "chunk", [70, 3, 1], 33, "given", activates=False, state=torch.bfloat16),
        partial(kda, "chunk", [130] + [1] * 8, 95),  # so many steps that their packs replace each other
        partial(kda, "chunk", [130] + [1] * 8, 95, "softplus", norm=True),
    ],
    "kda_decode": [
        partial(decode, [1, 1], 1, slots=[[1], [-1]]),
        partial(decode, [3, 2], 1, accepted=[2, 3], form="softplus", dtype=torch.bfloat16),
        partial(decode, [3, 2], 1, accepted=[2, 3], replay=True),
        partial(decode, [3], 1, replay=True),
        partial(decode, [2, 0, 1], 1, accepted=[1, 2, 2], replay=True),
        partial(decode, [10], 1, accepted=[9]),
        partial(decode, [10, 1], 1, accepted=[9, 10], replay=True),
        partial(decode, [2, 0], 1, accepted=[1, 2], replay=True, dtype=torch.bfloat16),
        partial(decode, [1] * 9, 16),
        partial(decode, [2] * 9, 16, accepted=[1, 2, 2] * 3, replay=True),
        partial(decode, [0] * 8 + [1], 12, accepted=[1] * 9, replay=True),
    ],
    "causal_conv1d": [partial(conv, [1, 70, 3, 2, 2], 64), partial(conv, [100, 2, 33] * 8, 2304)],
    "dequant_situ_quant": [
        partial(situ, ops.npu_dequant_situ_quant, 3, 33),
        partial(situ, ops.npu_dequant_situ_quant, 3, 576),
        partial(dequant, [1, 0, 2], 40),
        partial(dequant, [2], 6200),
        partial(situ, ops.npu_dequant_situ_quant, 200, 3072),
        partial(dequant, [5, 0, 150, 3], 3100),
    ],
    "situ_mx_quant": [
        partial(situ, ops.npu_situ_mx_quant, 3, 96),
        partial(situ, ops.npu_situ_mx_quant, 200, 3072, **K3),
        partial(situ, ops.npu_situ_mx_quant, 1, 20000),  # enough tiles to reuse each buffer
    ],
    "mla_prolog_v3": [
        *(partial(prolog, 3, mode=mode, rope=mode != 1, norm=mode != 2) for mode in (0, 1, 2)),
        partial(prolog, 5, cache_mode="PA_NZ", mode=1, smooth_scales_cq=torch.ones(1, prolog_case.SMALL[1])),
        *(partial(prolog, 600, mode=mode, rope=mode != 0, norm=mode != 1) for mode in (0, 1, 2)),
        partial(prolog, 20, (2048, 512, 512, 30, 128, 64), mode=2, rope=True),
        partial(prolog, 2051, (32, 32, 48, 1, 48, 16), rope=True),  # three windows
        partial(prolog, 130, (2048, 512, 512, 4, 128, 64)),
    ],
}
