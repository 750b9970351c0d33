"""Triton's interpreter in place of triton-ascend, so that vllm-ascend's own Triton kernels run."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.ascend.npu.graph import as_one_call
from tests.support.ascend.npu.libraries import define

_binary_op, _cast = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl
_patch_lang, _patched = interpreter._patch_lang, set()


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(x):
    bits = x.data.astype(np.float32).view(np.uint32)
    return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)


def binary_op(self, lhs, rhs, op):
    """The interpreter computes on a bfloat16's bits, and gives a comparison its operands' type."""
    result = _binary_op(self, _widened(lhs), _widened(rhs), op)
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return _rounded(result) if lhs.dtype.scalar == tl.bfloat16 else result


def cast(self, x, dtype):
    return _rounded(_widened(x)) if dtype.scalar == tl.bfloat16 else _cast(self, _widened(x), dtype)


def get_bf16(self, value):
    """The interpreter has constants of every type but this one."""
    return _rounded(self.get_fp32(value))


@define("triton.language.extra.cann.extension.get_element")
def get_element(x, index):
    index = tuple(int(i.handle.data.item()) if isinstance(i, tl.tensor) else int(i) for i in index)
    return tl.tensor(TensorHandle(x.handle.data[index].reshape(1), x.dtype), x.dtype)


class CompiledKernel:
    """What `warmup` gives on a device. A launch passes all arguments by position, the constants too."""

    def __init__(self, function):
        self.function = function
        constants = GridExecutor(function.fn, function.arg_names, None).constexprs
        self.src = SimpleNamespace(signature=dict.fromkeys(constants, "constexpr"))

    def __getitem__(self, grid):
        return self.function[grid]


def arange(self, start, end, *, ret_ty=None):
    """triton-ascend's blocks need not be powers of two."""
    ret_ty = ret_ty or tl.block_type(tl.int32, [end - start])
    return self.tensor(self.builder.create_make_range(ret_ty.to_ir(self.builder), start, end), ret_ty)


def patch_lang_once(function):
    """Nothing here is ever compiled, so the language can stay patched. That halves a launch's time."""
    modules = tuple(
        any(value is module for value in function.__globals__.values()) for module in (tl, tl.core)
    )
    if modules not in _patched:
        _patched.add(modules)
        _patch_lang(function)
    return SimpleNamespace(restore=lambda: None)


def install():
    InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl = binary_op, cast
    InterpreterBuilder.get_bf16 = get_bf16
    InterpretedFunction.warmup = lambda self, *args, grid, **kwargs: CompiledKernel(self)
    GridExecutor.__call__ = as_one_call(GridExecutor.__call__)
    tl.semantic.TritonSemantic.arange = arange
    triton._utils.is_power_of_two = lambda size: True

    interpreter._patch_lang = patch_lang_once
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # vllm-ascend sizes its grids by these counts, and the interpreter runs one program after the other.
    utils = SimpleNamespace(get_device_properties=lambda device: {"num_aicore": 1, "num_vectorcore": 2})
    triton.runtime.driver.set_active(SimpleNamespace(utils=utils))
