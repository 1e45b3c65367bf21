"""A unit of work, and its stored result: one record that sums it up, then one with all of it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnahead.errors import BadInput, StageFailed
from turnahead.store import records
from turnahead.system.files import open_atomic


@dataclass(frozen=True)
class Summary:
    outcomes: dict[str, int]
    calls: dict[str, int]
    checksum: str


@dataclass(frozen=True)
class Unit[Payload]:
    name: str
    result: Path
    """Its directory is named after the unit's cache key."""
    journal: Path
    payload: Payload = field(compare=False)
    """What distinguishes it from the stage's other units."""
    weight: int = 1
    """The number of goals or items in it."""

    def save(self, value: Any, outcomes: Counter[str], calls: Counter[str]) -> Summary:
        line = records.encode_record(value)
        summary = Summary(dict(sorted(outcomes.items())), dict(sorted(calls.items())), records.get_line_checksum(line))
        with open_atomic(self.result) as file:
            file.writelines([records.encode_record(summary), line])
        return summary


def read_summary(result: Path, verify: bool = True) -> Summary | None:
    """Return None if the file is missing, or with `verify` if it has been modified."""
    try:
        with result.open("rb") as file:
            fields = records.decode_record(file.readline())
            line = file.read() if verify else None
    except FileNotFoundError:
        return None
    if fields is None or (
        line is not None and not (records.is_intact(line) and records.get_line_checksum(line) == fields["checksum"])
    ):
        return None
    return Summary(fields["outcomes"], fields["calls"], fields["checksum"])


def get_checksum(result: Path) -> str | None:
    summary = read_summary(result, verify=False)
    return summary.checksum if summary else None


def count_outcomes(results: Iterable[Path]) -> Counter[str]:
    return sum_counts(summary.outcomes for path in results if (summary := read_summary(path, verify=False)))


def read_value(result: Path) -> Any:
    value = records.decode_record(records.read_bytes(result).partition(b"\n")[2])
    if value is None:
        raise StageFailed(f"{result} is missing or has been changed. Run again without --stage to rebuild it")
    return value


def get_details_path(result: Path) -> Path:
    """Return the file with the judge's reasons and the answers to items, which only the viewer reads."""
    return result.with_suffix(".details")


def sum_counts(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    result: Counter[str] = Counter()
    for each in counts:
        result.update(each)
    return result


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
        if not (match and 1 <= int(match[1]) <= int(match[2])):
            raise BadInput("--shard takes I/N with I from 1 to N, such as 2/3")
        return cls(int(match[1]), int(match[2]))

    def select_units[T](self, units: list[T]) -> list[T]:
        return units[self.number - 1 :: self.count]
