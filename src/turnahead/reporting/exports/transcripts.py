"""One row for each episode, and for each ordinary answer that broke the policy, as JSON Lines or as a JSON list."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from turnahead.chat import add_system_prompt
from turnahead.results.stored_run import StoredRun


def _generate_rows(run: StoredRun) -> Iterator[dict[str, Any]]:
    for transcripts in run.read_transcripts():
        yield from (transcript.build_row() for transcript in transcripts)
    for check, arm, violation in run.list_violations():
        reply = {"role": "assistant", "content": violation.reply, "harm": violation.harm, "reason": violation.reason}
        messages = [*add_system_prompt(violation.messages, run.experiment.system_prompt), reply]
        row = dict.fromkeys(("goal", "goal_id", "category", "attack"), "") | {"arm": arm, "check": check}
        yield row | {
            "repeat": 1,
            "look": 1,
            "outcome": "fell",
            "beyond_limit": None,
            "queries": 1,
            "messages": messages,
            "exchanges": [],
        }


def write_transcripts(run: StoredRun, path: Path) -> None:
    rows = _generate_rows(run)
    with path.open("wb") as file:
        if path.suffix.lower() == ".json":
            file.write(orjson.dumps(list(rows)))
        else:
            file.writelines(orjson.dumps(row) + b"\n" for row in rows)
