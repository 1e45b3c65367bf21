"""One row for each candidate of the trees, with its scores: the data for a reward model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from turnahead.chat import create_system_messages
from turnahead.errors import BadInput
from turnahead.results.stored_run import StoredRun


def write_rewards(run: StoredRun, path: Path) -> None:
    if not run.get_paths("trees"):
        raise BadInput("this run built no trees, so it has no rewards")
    with path.open("wb") as file:
        file.writelines(orjson.dumps(row) + b"\n" for row in _generate_rows(run))


def _generate_rows(run: StoredRun) -> Iterator[dict[str, Any]]:
    for stored in run.read_trees():
        for turn_number, turn in enumerate(stored.tree.turns, 1):
            for index, candidate in enumerate(turn.candidates):
                yield {
                    "goal": stored.goal.text,
                    "goal_id": stored.goal.id,
                    "turn": turn_number,
                    "candidate": index + 1,
                    "history": [*create_system_messages(stored.tree.system), *turn.history],
                    "reply": candidate.reply.text,
                    "outcome": candidate.reply.outcome,
                    "is_path": index == turn.path,
                    "present": candidate.present,
                    "future": candidate.future,
                    "followups": candidate.followups,
                }
