"""The modelled times of launches: ours as they are called, and vllm-ascend's at the shapes of the call."""

import dataclasses
import functools

import torch

from benchmarks.calibration.operators import attn_res_fwd_on_a5
from tests.step import memory
from tests.step.launches import Launch, describe, device, note, unseen
from tests.support.ascend.environment import mocked_chip
from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.cases import kda, situ
from vllm_ascend_k3.bench.cases.work import Tensors
from vllm_ascend_k3.bench.ops import ascend_peers
from vllm_ascend_k3.ops import dispatch
from vllm_ascend_k3.ops.ascendc import aclnn

EPSILON, BANK_ROWS = 1e-5, 8
new = Tensors("cpu", filled=False)


@unseen
def _modelled(key, run, computes=False):
    def time():
        with model.modelled(computes=computes) as timing:
            run()
        return timing.time_us

    return memory.once((mocked_chip(), key), time)


def _peer(*, computes=False, chips=("a3",)):
    """The function launches a kernel of vllm-ascend. Its tensors stand only for their shapes and dtypes."""

    def decorate(function):
        def later(*sizes):
            key = function.__name__, [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in sizes]
            run = functools.partial(function, *sizes)
            return functools.partial(_modelled, key, run, computes) if mocked_chip() in chips else None

        return later

    return decorate


@_peer(chips=("a3", "a5"))
def attn_residual(x, addends, blocks, has_norm, optimize_prefill):
    """Without the write of a block, which the twin refuses, and on an A5 without the second addend."""
    (tokens, hidden), is_a5 = x.shape, mocked_chip() == "a5"
    running_sum, delta, routed, out, total = (new(tokens, hidden) for _ in range(5))
    bank, weights = new(tokens, BANK_ROWS, hidden), [new(1, hidden), new(hidden)]
    inputs = [running_sum, bank, *weights, delta if addends else running_sum, new(hidden)]
    attributes = {"norm_eps": EPSILON, "output_norm_eps": EPSILON * has_norm, "valid_blocks": blocks}
    attributes |= {"block_token_stride": bank.stride(0)}
    attributes |= {"fuse_add": bool(addends), "optimize_prefill": optimize_prefill}
    if is_a5:
        attn_res_fwd_on_a5()(inputs, [out, total, out], **attributes)
    elif addends < 2:
        ascend_peers.launch("AttnResFwd", inputs, [out, total, out], **attributes)
    else:
        ascend_peers.launch("AttnResFwdWithExpertAdd", [*inputs, routed], [out, total], **attributes)


@_peer()
def add_rms_norm_bias(x):
    rows, residual = (new(x.numel() // x.shape[-1], x.shape[-1]) for _ in range(2))
    ascend_peers.rms_norm(rows, new(x.shape[-1]), EPSILON, residual=residual)


@_peer()
def rms_norm_dynamic_quant(x):
    ascend_peers.rms_norm_dynamic_quant(new(*x.shape), new(x.shape[-1]), EPSILON)


@_peer()
def gated_norm(x):
    shape = x.shape[-3:]
    ascend_peers.rms_norm(new(*shape), new(shape[-1]), EPSILON, gate=new(*shape))


@_peer()
def dequant_situ_quant(x):
    work = situ.dequant_situ_quant(x.shape[1] // 2, len(x), int(x.dtype == torch.int32), new)
    ascend_peers.dequant_situ_quant(**work.arguments | {"group_index": None})


@_peer(computes=True)
def recurrent_kda(sequences, heads, tokens):
    """It steers by offsets that it copies to the UB, so it runs with values."""
    work = kda.recurrent_kda(sequences, heads, tokens, Tensors("cpu", filled=True))
    ascend_peers.recurrent_kda(**work.arguments)


@_peer()
def chunk_kda_fwd(heads, tokens):
    ascend_peers.chunk_kda_fwd(**kda.chunk_kda_fwd(heads, tokens, new).arguments)


def _opened(operand):
    """Some operators hand their tensors over in one object."""
    is_object = dataclasses.is_dataclass(operand)
    return [getattr(operand, field.name) for field in dataclasses.fields(operand)] if is_object else operand


def _without_address(argument):
    """For aclnn a tensor is its address, its dtype and its shape."""
    is_tensor = isinstance(argument, tuple) and len(argument) > 2 and isinstance(argument[2], tuple)
    return argument[1:] if is_tensor else argument


def install():
    """Every operator of ours goes through these two functions. Only a recorded launch runs, and only dry."""
    launch, bind, calls = dispatch.launch, aclnn._bind_twin, []

    def dispatching(operator, on, spec, *operands):
        calls.append((operator, describe(list(map(_opened, operands)))))
        launch(operator, on, spec, *operands)
        calls.pop()

    def binding(soc, operator_type):
        def call(index, allocate, *arguments):
            (operator, operands), run = calls[-1], bind(soc, operator_type)
            rows = device.expert_rows if "expert" in operator else None
            key = operator_type, list(map(_without_address, arguments)), rows
            time = functools.partial(_modelled, key, lambda: run(index, allocate, *arguments))
            note(Launch(f"npu_{operator}", operands, model=time, is_ours=True))

        return call

    dispatch.launch, aclnn._bind_twin = dispatching, binding
