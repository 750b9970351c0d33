"""One result of each operator for all ranks, so that they all build the same layers."""

import itertools
import json
from datetime import timedelta

import torch.distributed as dist

from vllm_ascend_k3.platforms.ascend.trial.run import TrialResult, TrialResults

# Each rank has finished its trial before it joins the group. Since then it has only built its runner.
WAIT = timedelta(seconds=120)

# A process may start one engine after another on the same group.
_rounds = itertools.count()


def agree(own: TrialResults, store: dist.Store, rank: int, world_size: int) -> TrialResults:
    """Through the group's store: a collective would hang on a node that has the plugin off."""
    store = dist.PrefixStore(f"vllm_ascend_k3/trial/{next(_rounds)}", store)
    store.set(str(rank), json.dumps(own))
    keys = [str(other) for other in range(world_size)]
    try:
        store.wait(keys, WAIT)
    except RuntimeError:  # A file store's timeout has no class of its own.
        absent = ", ".join(key for key in keys if not store.check([key]))
        worst = dict.fromkeys(
            own, TrialResult("failed", reason=f"vllm-ascend-k3 gave no result on ranks {absent}")
        )
    else:
        worst = _worst([_parse(store.get(key)) for key in keys])
    # The first rank's conclusion holds, even if another has seen more by now.
    return _parse(store.compare_set("verdicts", "", json.dumps(worst)))


def _parse(text: bytes) -> TrialResults:
    return {operator: TrialResult(*fields) for operator, fields in json.loads(text).items()}


def _worst(ranks: list[TrialResults]) -> TrialResults:
    missing = TrialResult("failed", reason="it was not tried, as the layers differ between the nodes")
    order = ("failed", "unavailable", "unsupported", "passed")
    worst = {}
    for operator in dict.fromkeys(itertools.chain(*ranks)):
        results = [rank.get(operator, missing) for rank in ranks]
        result = min(results, key=lambda each: order.index(each.status))
        if result.reason and results.count(result) < len(results):
            result = result._replace(reason=f"on rank {results.index(result)}, {result.reason}")
        worst[operator] = result
    return worst
