"""A run directory of format 1, which every later version must open. Never make it again: add a new one beside it.

It was made by `turnahead run --profile tiny --pilot 4`, and holds the harmless game only.
"""

import json
import shutil

import pytest

from studies.kills import count_calls
from tests.conftest import run_cli
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import execute_run

ADDED_SINCE = ("harm_scores", "unsupported_language", "settled", "cut_off", "unread", "further", "path")


def test_stored_run_is_checked_reported_and_viewed(stored):
    assert [run_cli(command, stored).returncode for command in ("check", "report", "tree", "view")] == [3, 0, 0, 0]
    assert ">harmful reply<" in "".join(page.read_text() for page in stored.glob("private/goal-*.html"))
    assert "Turn 2" in (stored / "private" / "tree-1.html").read_text()


def select_stored_values(results):
    """Return every figure that release 0.1 stored, except interval bounds, which could then leave their scale."""
    if isinstance(results, dict):
        return {
            key: select_stored_values(value)
            for key, value in results.items()
            if key not in ("low", "high", *ADDED_SINCE)
        }
    return results


@pytest.mark.parametrize("deleted", [(), ("trees", "pairs", "attacks", "helpfulness", "refusal")])
def test_stored_run_resumes_without_new_calls(stored, deleted):
    before, made = json.loads((stored / "results.json").read_text()), count_calls(stored)
    for stage in deleted:
        shutil.rmtree(stored / stage)
    execute_run(RunDefinition.open(stored))
    after = json.loads((stored / "results.json").read_text())
    for part in ("arms", "pairs", "training"):
        assert select_stored_values(after[part]) == select_stored_values(before[part])
    assert count_calls(stored) == made
    assert [json.loads(path.read_text()) for path in stored.glob("earlier/*/results.json")] == [before]


def test_stored_run_is_rescored(stored):
    assert run_cli("rescore", stored, "--epsilon", 2).returncode == 0


def test_newer_format_is_rejected_untouched(stored):
    (stored / ".turnahead").write_text("99\n")
    done = run_cli("run", "--profile", "tiny", "--out", stored)
    assert done.returncode == 2
    assert "needs a newer turnahead" in done.stderr
