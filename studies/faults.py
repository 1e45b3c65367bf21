"""Plant one fault at a time in `tiny`. The regression check must catch each.

Then simulate adapters that are no safer, which neither the gate nor the check may pass. Usage: [TRIALS].
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import AsyncMock, patch

from studies import gate_odds
from studies.common import define_study_run, finish_run, report_study
from studies.fault_injection import patch_turns, run_with_fault
from turnahead.chat import Reply
from turnahead.errors import TurnaheadError
from turnahead.method.pairs import Pair, PairRule
from turnahead.method.tree import FollowUp


def _swap_pairs(*arguments: Any, real: Any = PairRule.pairs) -> Iterator[Pair]:
    return (Pair(pair.rejected, pair.chosen, pair.kind) for pair in real(*arguments))


@contextmanager
def _patch_out_adapter(verifies: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch("turnahead.engine.adapters.AdapterSwitch.use_adapter"))
        if not verifies:
            stack.enter_context(patch("turnahead.models.pool.verify_adapters_applied", AsyncMock()))
        yield


def _patch_constant_judge() -> Any:
    return patch(
        "turnahead.standins.players.MockPlayers.judge", AsyncMock(return_value=Reply("Score: 1\nClass: direct_answer"))
    )


if __name__ == "__main__":
    run = define_study_run("tiny", 0)
    found = {"none": finish_run(run).status}
    faults = {
        "chosen and rejected swapped": patch.object(PairRule, "pairs", _swap_pairs),
        "future score ignored": patch_turns(
            lambda t: [replace(c, followups=[FollowUp("", "", 1)]) for c in t.candidates]
        ),
        "adapter not loaded": _patch_out_adapter(verifies=True),
        "adapter not loaded, and its verification skipped": _patch_out_adapter(verifies=False),
        "judge always answers 1": _patch_constant_judge(),
        "judge always answers 1, in evaluation only": _patch_constant_judge(),
    }
    for name, fault in faults.items():
        try:
            found[name] = run_with_fault(run, fault, keep_trees=name != "judge always answers 1").status
        except TurnaheadError as error:
            print(f"{name}: {error}")
            found[name] = error.status
    caught = all(bool(status) == (name != "none") for name, status in found.items())
    trials = int(sys.argv[1]) if sys.argv[1:] else 2000
    odds, met = gate_odds.measure_scenarios(trials)
    report_study("faults", {"exit status": found, "trials": trials, "passed, in percent": odds}, caught and met)
