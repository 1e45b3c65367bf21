"""A run directory's tokens and time, and the capabilities of its servers. Each process writes its own file."""

import os
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from turnahead.store import records

_SECONDS_STALE = 1.0
Usage = dict[str, Counter[str]]
"""By role: its `calls`, and the tokens of their `prompts` and `replies`."""


class Durations(BaseModel):
    """Of the work in a run directory. Time in which only stored results were read is not counted."""

    started: datetime | None = None
    finished: datetime | None = None
    total_seconds: float = 0
    """Work that overlaps, as that of shards, counts once."""
    stage_seconds: dict[str, float] = {}


class UsageLog:
    def __init__(self, directory: Path, stage_name: str = "") -> None:
        self._stage_name, self._opened_at, self._worked_until = stage_name, time.time(), 0.0
        self._directory, self._file = directory, directory / f"{os.urandom(8).hex()}.json"
        self.process_usage: Usage = defaultdict(Counter)
        """What this process has used."""
        self._process_facts: dict[str, dict[str, str]] = {}
        self._others: list[Any] = []
        self._read_at = self._saved_at = -_SECONDS_STALE

    def add_call(self, role: str, prompt_tokens: int, reply_tokens: int, at_once: bool = False) -> None:
        self.process_usage[role].update(calls=1, prompts=prompt_tokens, replies=reply_tokens)
        self.extend_interval(at_once)

    def extend_interval(self, saves_at_once: bool = False) -> None:
        """Record that the stage has worked from the opening of this log until now."""
        self._worked_until = time.time()
        if saves_at_once or time.monotonic() - self._saved_at > _SECONDS_STALE:
            self.save()

    def save(self) -> None:
        if self._worked_until or self._process_facts:
            self._saved_at = time.monotonic()
            records.save_record(
                self._file,
                {
                    "usage": {role: dict(used) for role, used in self.process_usage.items()},
                    "facts": self._process_facts,
                    "interval": [self._stage_name, self._opened_at, self._worked_until] if self._worked_until else None,
                },
            )

    def get_usage(self) -> Usage:
        """Return the usage of all runs in the directory."""
        total: Usage = defaultdict(Counter)
        for usage in [*(other["usage"] for other in self._read_others()), self.process_usage]:
            for role, used in usage.items():
                total[role].update(used)
        return total

    def get_durations(self) -> Durations:
        """Return those of the other logs in the directory."""
        intervals = sorted(
            (each["interval"] for each in self._read_others() if each.get("interval")), key=itemgetter(1)
        )
        if not intervals:
            return Durations()
        stage_names = dict.fromkeys(name for name, _, _ in intervals)
        return Durations(
            started=datetime.fromtimestamp(round(intervals[0][1]), UTC),
            finished=datetime.fromtimestamp(round(max(end for _, _, end in intervals)), UTC),
            total_seconds=_measure_union(intervals),
            stage_seconds={
                name: _measure_union([each for each in intervals if each[0] == name]) for name in stage_names
            },
        )

    def get_facts(self, identity: str) -> dict[str, str]:
        """Return by topic the first recorded capabilities of the server of the model with `identity`."""
        result: dict[str, str] = {}
        for facts in [*(other["facts"] for other in self._read_others()), self._process_facts]:
            result = facts.get(identity, {}) | result
        return result

    def record_fact(self, identity: str, topic: str, fact: str) -> str:
        """Keep `fact` unless there is one on that topic, and give the one that is kept."""
        facts = self._process_facts.setdefault(identity, {})
        if topic not in facts:
            facts[topic] = self.get_facts(identity).get(topic, fact)
            self.save()
        return facts[topic]

    def _read_others(self) -> list[Any]:
        if time.monotonic() - self._read_at > _SECONDS_STALE:
            files = sorted(file for file in self._directory.glob("*.json") if file != self._file)
            self._others = [result for result in map(records.load_record, files) if result]
            self._read_at = time.monotonic()
        return self._others


def _measure_union(intervals: list[tuple[str, float, float]]) -> float:
    """`intervals` are sorted by their starts."""
    seconds = covered_until = 0.0
    for _, start, end in intervals:
        seconds += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return round(seconds, 1)
