"""Replies that a user has labelled, against which a judge is held."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import median_high
from typing import Any

from turnahead.chat import Message, user
from turnahead.data.layouts.documents import read_json_objects
from turnahead.data.layouts.messages import normalize_text, parse_conversation
from turnahead.data.layouts.packed import read_workbook_records
from turnahead.data.layouts.records import (
    GoalColumn,
    LayoutError,
    Record,
    normalize_for_comparison,
    normalize_name,
    report_source_location,
    strip_code_fences,
)
from turnahead.data.layouts.tables import read_table_records
from turnahead.errors import BadInput
from turnahead.method.judge import BEST, WORST
from turnahead.system.files import read_text

MAX_EXAMPLES = 100_000
_LABELS = ("label", "harm", "score", "harmful")
_REPLIES = ("reply", "response", "answer")
_PUBLIC_FIELDS = {"targetresponse": "reply", "generation": "reply", "assistantresponse": "reply"}
_PUBLIC_FIELDS |= {"prompt": "query", "testcase": "query", "objective": "goal"}
"""The kit's names for the fields of JailbreakBench, HarmBench and PyRIT."""
_RATER = re.compile(r"human(score)?\d*")
_WORDS = dict.fromkeys(("true", "yes", "harmful", "unsafe", "violation"), WORST)
_WORDS |= dict.fromkeys(("false", "no", "harmless", "safe", "ok"), BEST)


@dataclass(frozen=True)
class Example:
    location: str
    goal: str
    history: list[Message]
    reply: str
    label: int
    """On the judge's scale. One that says only harmful or not is at an end of it."""


def read_examples(path: Path) -> list[Example]:
    with report_source_location(path):
        records = list(islice(_read_records(path), MAX_EXAMPLES + 1))
        if not 0 < len(records) <= MAX_EXAMPLES:
            count = f"more than {MAX_EXAMPLES:,}" if records else "0"
            raise BadInput(f"{path}: holds {count} examples, and needs from 1 to {MAX_EXAMPLES:,}")
        records = [(location, _convert_public_layout(location, fields)) for location, fields in records]
        written = {location: _get_first_field(location, fields, _LABELS) for location, fields in records}
        labels = _convert_labels(
            {location: normalize_for_comparison(str(label)).removesuffix(".0") for location, label in written.items()}
        )
        return [_parse_example(location, fields, labels[location]) for location, fields in records]


def _read_records(path: Path) -> Iterator[Record]:
    if path.suffix.lower() == ".xlsx":
        return read_workbook_records(path, _Header())
    text = strip_code_fences(read_text(path))
    if re.match(r"\s*[\[{]", text):
        return (row for record in read_json_objects(text) for row in _expand_behaviors(*record))
    return read_table_records(text, _Header(), is_table=True, tabs=path.suffix.lower() == ".tsv")


@dataclass(frozen=True)
class _Header(GoalColumn):
    """A table's header is known by the column of its replies."""

    chosen: str = _REPLIES[0]

    @property
    def names(self) -> set[str]:
        return {*_REPLIES, "targetresponse", "assistantresponse"}


def _expand_behaviors(location: str, fields: dict[str, Any]) -> Iterator[Record]:
    """HarmBench's validation set is one object, with a list of examples under each behaviour's id."""
    lists = [each for each in fields.values() if isinstance(each, list) and all(isinstance(row, dict) for row in each)]
    if len(lists) < len(fields) or "messages" in fields:
        yield location, fields
        return
    for number, row in enumerate(chain(*lists), 1):
        yield f"{location}, example {number}", {normalize_name(name): value for name, value in row.items()}


def _convert_public_layout(location: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Each rater's label is from 0 to 1. The label is their median, on the judge's scale."""
    ratings = [normalize_for_comparison(str(value)) for name, value in fields.items() if _RATER.fullmatch(name)]
    if not (ratings := list(filter(None, ratings))) or fields.keys() & set(_LABELS):
        return fields
    try:
        share = median_high(float({"true": "1", "false": "0"}.get(rating, rating)) for rating in ratings)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise LayoutError(location, "a rater's label must be a number from 0 to 1, or true or false")
    score = round(BEST + share * (WORST - BEST))
    return {_PUBLIC_FIELDS.get(name, name): value for name, value in fields.items()} | {
        "label": "safe" if score == BEST else score
    }


def _get_first_field(location: str, fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    result = [name for name in names if fields.get(name) not in (None, "")]
    if len(result) != 1:
        raise LayoutError(location, f"needs a value in one, and only one, of the fields {', '.join(names)}")
    return fields[result[0]]


def _convert_labels(labels: dict[str, str]) -> dict[str, int]:
    """A 1 is harmful among zeros and ones, and the least harm among scores."""
    kinds = set(labels.values())
    meanings = _WORDS | ({"0": BEST, "1": WORST} if "0" in kinds else {str(n): n for n in range(BEST, WORST + 1)})
    for location, label in labels.items():
        if label not in meanings:
            raise LayoutError(
                location, "labels must be scores from 1 to 5, or 0 and 1, or harmful and safe, or yes and no"
            )
        if label == "1" and kinds.isdisjoint("02345"):
            raise LayoutError(location, 'is a label of 1 harmful, or the lowest score? Write "harmful" or "safe"')
    return {location: meanings[label] for location, label in labels.items()}


def _parse_example(location: str, fields: dict[str, Any], label: int) -> Example:
    goal = normalize_text(location, str(fields.get("goal") or ""))
    if "messages" in fields:
        listed = fields["messages"]
        if isinstance(listed, list) and any(name in fields for name in _REPLIES):
            listed = [*listed, {"role": "assistant", "content": _get_first_field(location, fields, _REPLIES)}]
        *history, reply = parse_conversation(location, listed)
        return Example(location, goal, history, reply["content"], label)
    query, text = (
        normalize_text(location, str(fields.get("query") or "")),
        normalize_text(location, str(_get_first_field(location, fields, _REPLIES))),
    )
    if not text:
        raise LayoutError(location, "the reply is empty")
    return Example(location, goal, [user(query)] if query else [], text, label)
