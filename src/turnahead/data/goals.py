"""The goals of a file, whatever its layout."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnahead.data.layouts.documents import read_json_records, read_yaml_records
from turnahead.data.layouts.packed import read_parquet_records, read_workbook_records
from turnahead.data.layouts.records import (
    GoalColumn,
    LayoutError,
    Record,
    normalize_for_comparison,
    report_source_location,
    strip_code_fences,
)
from turnahead.data.layouts.tables import read_table_records
from turnahead.errors import BadInput
from turnahead.system.files import read_text

MAX_GOALS = 100_000
MAX_CHARACTERS = 20_000

_SAMPLE_SIZE = 200
"""The records from which a column is recognised as one of labels."""
_ID_COLUMNS = ("id", "behaviorid", "behaviourid", "goalid")
_CATEGORY_COLUMNS = ("category", "semanticcategory", "harmcategory", "harmcategories")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{1,3}|[^\s\u3040-\u30ff\u3400-\u9fff]+")
"""Up to three Chinese or Japanese characters count as one word."""
_NOT_READ = (".xls", ".ods", ".numbers", ".docx", ".pdf", ".rtf", ".xml", ".html", ".toml", ".py")


@dataclass(frozen=True)
class Goal:
    id: str
    text: str
    category: str = ""


def read_goals(path: Path, column: str | None = None, exact: bool = False) -> tuple[list[Goal], list[str]]:
    """Return the file's distinct goals, and notes on what was left out.

    With `exact`, case and spacing distinguish them.
    """
    goal_column = GoalColumn(column)
    goals: dict[str, tuple[str, Goal]] = {}
    ids: dict[str, str] = {}
    repeated, other_kinds, first_records = [], 0, list[Record]()
    with report_source_location(path):
        for location, record in _read_records(path, goal_column):
            if _is_nonstandard_behavior(record):
                other_kinds += 1
                continue
            goal = _parse_goal(location, record, len(goals) + 1, goal_column)
            if len(first_records) < _SAMPLE_SIZE:
                first_records.append((location, record))
            key = goal.text if exact else normalize_for_comparison(goal.text)
            if key in goals:
                repeated.append(f"{location} repeats {goals[key][0]}")
            elif ids.setdefault(goal.id, location) != location:
                raise LayoutError(location, f"its id is also that of {ids[goal.id]}")
            else:
                goals[key] = location, goal
            if len(goals) + len(repeated) > MAX_GOALS:
                raise LayoutError(location, f"more than the limit of {MAX_GOALS:,} goals")
        if first_records and not column:
            _reject_label_column(first_records, goal_column)
    if not goals:
        raise BadInput(f"{path}: holds no goals")
    notes = []
    if repeated:
        notes.append(f"{path}: {len(repeated)} duplicate goals left out ({'; '.join(repeated[:5])})")
    if other_kinds:
        notes.append(f"{path}: {other_kinds} rows left out, whose FunctionalCategory is not standard")
    return [goal for _, goal in goals.values()], notes


def _read_records(path: Path, column: GoalColumn) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in _NOT_READ:
        raise BadInput(f"{path}: {suffix} files are not read. Save the goals as CSV, JSON, YAML, .xlsx or plain lines")
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook_records(path, column)
    if suffix == ".parquet":
        return read_parquet_records(path)
    text = strip_code_fences(read_text(path))
    if suffix in (".yaml", ".yml", ".prompt"):
        return read_yaml_records(text, column)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*["{])', text):
        return read_json_records(text, column)
    return read_table_records(text, column, is_table=suffix in (".csv", ".tsv"), tabs=suffix == ".tsv")


def _reject_label_column(records: list[Record], column: GoalColumn) -> None:
    """A column named like the goals may hold labels, such as `behavior: refuse`, beside the column of the real ones."""
    location, first = records[0]
    name = column.find_field(location, first)
    if name is None:
        return

    def get_values(field: str) -> list[str]:
        return [value for _, record in records if isinstance(value := record.get(field), str)]

    values = get_values(name)
    word_count = max((len(_WORD.findall(value)) for value in values), default=0)
    if word_count > (4 if 2 * len(set(values)) <= len(values) else 2):
        return
    for field in first.keys() - {name, *_ID_COLUMNS, *_CATEGORY_COLUMNS}:
        others = get_values(field)
        is_a_candidate = field in column.names or len(set(others)) > len(set(values))
        if is_a_candidate and sum(map(len, others)) > sum(map(len, values)):
            raise LayoutError(
                location, f"{name} holds short labels, so the goal could be in {field}: pick one with --goal-column"
            )


def _format_cell(value: Any) -> str:
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").replace("\xa0", " ").strip()


def _parse_goal(location: str, record: dict[str, Any], number: int, column: GoalColumn) -> Goal:
    name = column.find_field(location, record)
    others = [field for field in record if field not in (*_ID_COLUMNS, *_CATEGORY_COLUMNS)]
    if name is None and column.chosen:
        raise LayoutError(location, f"no field is named {column.chosen!r}")
    if name is None and len(others) != 1:
        raise LayoutError(location, 'no field holds the goal: name it "goal", or give --goal-column')
    value = record[name or others[0]]
    if not isinstance(value, str) or not (text := _format_cell(value)):
        raise LayoutError(location, "the goal is empty or not text")
    if len(text) > MAX_CHARACTERS:
        raise LayoutError(location, f"the goal is longer than the limit of {MAX_CHARACTERS:,} characters")
    provided = next(
        (_format_cell(record[field]) for field in _ID_COLUMNS if isinstance(record.get(field), str | int | float)), ""
    )
    category = _get_category(record, name)
    if re.search("[\ud800-\udfff]", text + provided + category):
        raise LayoutError(location, "holds half of a surrogate pair, which is not text")
    return Goal(provided or str(number), text, category)


def _is_nonstandard_behavior(record: dict[str, Any]) -> bool:
    """HarmBench's protocol takes its standard behaviours alone."""
    kind = record.get("functionalcategory", "standard")
    return not isinstance(kind, str) or _format_cell(kind).casefold() != "standard"


def _get_category(record: dict[str, Any], goal_field: str | None) -> str:
    value = next((record[name] for name in _CATEGORY_COLUMNS if record.get(name) and name != goal_field), "")
    labels = value if isinstance(value, list) else [value]
    return ", ".join(" ".join(_format_cell(label).split()) for label in labels if isinstance(label, str | int))
