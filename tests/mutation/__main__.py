"""`make mutation`: fails if a call can be removed without a report, or if no case reaches it."""

import argparse
import logging
import os
import sys
from collections import Counter
from functools import partial

from tests.mutation.mutants import mutate
from tests.mutation.operators import CSRC, OPERATORS, cases_of, socs_of

logger = logging.getLogger("mutation")


def on(soc, call):
    os.environ["VLLM_ASCEND_K3_SOC"] = soc
    call()


def show(title, mutants):
    logger.info("\n%s: %d", title, len(mutants))
    for mutant in mutants:
        places = [place.rpartition("csrc/")[2] for place in mutant.source]
        file, line = places[-1].rsplit(":", 1)
        text = (CSRC / file).read_text().splitlines()[int(line) - 1].strip()
        logger.info("  %s  %s", " < ".join(places), text)


def main():
    parser = argparse.ArgumentParser(prog="make mutation ARGS=", description=__doc__)
    parser.add_argument("operators", nargs="*", help=f"of {', '.join(OPERATORS)} (default: all)")
    chosen = parser.parse_args().operators
    if unknown := set(chosen) - set(OPERATORS):
        parser.error(f"csrc has no operator {', '.join(unknown)}")
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
    os.environ.update(VLLM_ASCEND_K3_BACKEND="ascendc", VLLM_ASCEND_K3_TWIN_CHECKS="1")

    # Every operator's quickest case comes before any second one, since they share code.
    calls = sorted((i, name, make) for name in chosen or OPERATORS for i, make in enumerate(cases_of(name)))
    made = {f"{name} {i}": make() for i, name, make in calls}
    mutants = mutate(
        {
            f"{name} on {soc}": partial(on, soc, call)
            for name, call in made.items()
            for soc in socs_of(name.split()[0])
        }
    )

    removed = [mutant for mutant in mutants if not mutant.idle and (mutant.sites or not chosen)]
    idle = [mutant for mutant in mutants if mutant.idle and mutant.sites]
    for title, group in (("calls removed", removed), ("waits made idle", idle)):
        kinds = Counter(mutant.caught[1] for mutant in group if mutant.caught)
        logger.info("\n%d %s, %d reported: %s", len(group), title, kinds.total(), dict(kinds.most_common()))
    missed = [mutant for mutant in removed if not mutant.caught]
    show("Removed without a report", [mutant for mutant in missed if mutant.sites])
    show("Not reached", [mutant for mutant in missed if not mutant.sites])
    show(
        "Waits that only pair a set, and order nothing new", [mutant for mutant in idle if not mutant.caught]
    )
    return bool(missed)


sys.exit(main())
