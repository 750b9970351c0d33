"""Launches the Triton kernels on empty CPU tensors, for a caller that compiles them and runs nothing."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Case, Tensors
from vllm_ascend_k3.ops import dispatch, policy
from vllm_ascend_k3.ops.triton import settings

# Between them, these launch every kernel in each form that serving uses.
CHOSEN = {
    "chunk_kda_fwd": ["h6_t8192"],
    "recurrent_kda": ["b8_h6_t8"],
    "causal_conv1d": ["h6_t8192"],
    "kda_decode": ["b32_h6_t1", "b32_h6_t8", "b32_h6_t8_replay"],
    "rms_norm": ["h12_t8192_gated", "w7168_t8192_add"],
    "attn_residual": ["e4_t8192"],
    "situ_and_mul": ["w3072_t8192"],
    "moe_route": ["t32"],
    "moe_group": ["t32", "t8192"],
    "moe_combine": ["t32"],
    "state_copy": ["b1_h12"],
    "mla_decode": ["b32_h12_even", "b32_h12_t4_even"],
}


def cases_of(names: Mapping[str, Collection[str]]) -> Iterator[Case]:
    return (case for case in CASES if case.name in names.get(case.op, ()))


def launch(case: Case, tuning: settings.Settings) -> None:
    """From here on, this process sends every operator to Triton with `tuning`."""
    settings.INTERPRETER = tuning  # The tensors lie on the CPU.
    dispatch.launch = _on_triton
    work = case.work(Tensors("cpu", filled=False))
    work.function(**work.arguments | _serving_options(case.op, work.arguments))


def _on_triton(operator: str, device: object, spec: object, *operands: object) -> None:
    getattr(policy.backend_module(operator, "triton"), operator)(*operands)


def _serving_options(operator: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if operator not in ("chunk_kda_fwd", "causal_conv1d"):
        return {}
    slots = arguments["state_indices"]
    return {"has_initial_state": slots > 0, "checkpoint_offsets": slots, "checkpoint_indices": slots}
