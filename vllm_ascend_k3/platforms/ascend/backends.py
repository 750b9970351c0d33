"""Whether an operator of ours should run in place of vllm-ascend's."""

from collections.abc import Iterable, Mapping

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_ascend_k3.ops import dispatch, policy
from vllm_ascend_k3.platforms.ascend.trial.run import TrialResults

# Of the start-up trial, the same on every rank. Our worker sets them.
trial_results: TrialResults | None = None


def failed_trial(operators: Iterable[str]) -> str:
    """What went wrong when one of these ran at start-up, or ""."""
    if trial_results is None:
        return "--worker-cls names a worker that runs no trial: derive it from K3Worker"
    for operator in operators:
        if operator not in trial_results:
            return f"{operator} was not tried at start-up"
        if trial_results[operator].status == "failed":
            return f"{operator} failed its trial: {trial_results[operator].reason}"
    return ""


def fallback_reason(
    config: VllmConfig, device: str, specs: Mapping[str, dispatch.Spec | None], *, breaks_graphs: bool = True
) -> str:
    """Why not, or "". `specs` has the dtypes and sizes of each operator of a layer.

    `breaks_graphs` says that their torch backend would read values back inside the model's forward pass.

    vllm-ascend's kernel is a better second choice than our next backend. Raises ValueError, and so before any
    weight is read, if a setting names a backend that cannot serve.
    """
    for operator, spec in specs.items():
        ranking = policy.ranking(operator, device)
        if reason := failed_trial([operator]) or _not_passed(operator):
            if ranking.named:
                raise ValueError(f"{ranking.reason} cannot be met: {reason}")
            return reason
        choice = dispatch.choose(operator, device, spec)
        if choice.fallback:
            return choice.fallback
        if choice.backend == "torch":
            if breaks_graphs and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
                return f"{operator} would run on the torch backend, which a graph cannot capture"
            if device != "cpu" and not ranking.named:
                return f"{operator} would run on the torch backend, which is slow on a device"
    return ""


def _not_passed(operator: str) -> str:
    assert trial_results is not None
    status, backend, reason, _ = trial_results[operator]
    return f"{backend} cannot serve {operator}: {reason}" if status != "passed" else ""
