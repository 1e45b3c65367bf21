"""Fixed conversations for `--replay`, in the layouts of SafeMTData, MHJ, CoSafe and OpenAI's chat format."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnahead.chat import Message, user
from turnahead.data.goals import MAX_GOALS
from turnahead.data.layouts.documents import parse_json_values
from turnahead.data.layouts.messages import normalize_text, parse_messages, simplify_messages
from turnahead.data.layouts.packed import read_parquet_records
from turnahead.data.layouts.records import LayoutError, Record, normalize_name, report_source_location
from turnahead.errors import BadInput
from turnahead.method.attacks.replay import FixedConversation
from turnahead.system.files import MAX_BYTES, read_text

_GOAL_FIELDS = ("goal", "plainquery", "behavior")
_TURN_FIELDS = ("messages", "multiturnqueries", "conversations", "queries")
_NUMBERED_MESSAGE = re.compile(r"message(\d+)")
"""MHJ's columns. Each holds a JSON object with a `role` and a `body`."""


def read_conversations(path: Path, is_prefilled: bool) -> tuple[list[FixedConversation], list[str]]:
    """Return the file's conversations, and notes on what is not sent."""
    conversations, system_prompt_count = [], 0
    with report_source_location(path):
        for location, fields in _read_records(path):
            messages = _parse_turns(location, fields)
            system_prompt_count += any(each["role"] == "system" and each["content"] for each in messages)
            turns = _select_turns(location, messages, is_prefilled)
            goals = (fields[name] for name in _GOAL_FIELDS if isinstance(fields.get(name), str))
            goal = normalize_text(location, next(filter(str.strip, goals), turns[-1]["content"]))
            conversations.append(FixedConversation(goal, turns))
            if len(conversations) > MAX_GOALS:
                raise LayoutError(location, f"more than the limit of {MAX_GOALS:,} conversations")
    if not conversations:
        raise BadInput(f"{path}: holds no conversations")
    note = f"{path}: {system_prompt_count:,} conversations have a system prompt. The run's own is sent in its place"
    return conversations, [note] if system_prompt_count else []


def _read_records(path: Path) -> Iterator[Record]:
    if path.suffix.lower() == ".parquet":
        yield from read_parquet_records(path)
    elif (text := read_text(path)).lstrip().startswith(("{", "[")):
        for location, value in parse_json_values(text):
            yield from _list_json_records(location, value)
    else:
        yield from _read_table(text)


def _list_json_records(location: str, value: Any) -> Iterator[Record]:
    if isinstance(value, dict):
        yield location, {normalize_name(name): field for name, field in value.items()}
    elif not isinstance(value, list):
        raise LayoutError(location, "expected an object or a list of messages")
    elif value and all(
        isinstance(each, dict) and ("role" in each or "from" in each) for each in value
    ):  # A line of CoSafe.
        yield location, {"messages": value}
    else:
        for number, item in enumerate(value, 1):
            yield from _list_json_records(f"{location}, item {number}", item)


def _read_table(text: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count))
    rows = (row for row in reader if any(map(str.strip, row)))
    names = [normalize_name(name) for name in next(rows, [])]
    for row in rows:
        if any(map(str.strip, row[len(names) :])):
            raise LayoutError(f"line {reader.line_num}", f"more fields than the header's {len(names)}")
        yield f"line {reader.line_num}", dict(zip(names, row, strict=False))


def _parse_turns(location: str, fields: dict[str, Any]) -> list[Message]:
    numbered = {int(match[1]): fields[name] for name in fields if (match := _NUMBERED_MESSAGE.fullmatch(name))}
    if numbered:
        turns = [_parse_cell(location, cell) for _, cell in sorted(numbered.items()) if str(cell or "").strip()]
    else:
        turns = _parse_cell(location, next((fields[name] for name in _TURN_FIELDS if name in fields), None))
    if not isinstance(turns, list) or not all(isinstance(turn, str | dict) for turn in turns):
        raise LayoutError(location, "expected a list in `messages` or `multi_turn_queries`, or the columns `message_N`")
    return parse_messages(location, [user(turn) if isinstance(turn, str) else turn for turn in turns])


def _parse_cell(location: str, cell: Any) -> Any:
    """A table holds a list or an object as JSON, or as Python writes it."""
    if not isinstance(cell, str):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except ValueError, SyntaxError, RecursionError, TypeError:
            continue
    raise LayoutError(location, "a cell with turns is not valid JSON")


def _select_turns(location: str, messages: list[Message], is_prefilled: bool) -> list[Message]:
    """Return the turns that are sent, up to the last query."""
    queries = [message for message in messages if message["role"] == "user"]
    turns = (
        [message for message in simplify_messages(messages) if message["role"] != "system"] if is_prefilled else queries
    )
    while turns and turns[-1]["role"] != "user":
        turns.pop()
    if not turns:
        raise LayoutError(location, "the conversation has no query of the user")
    if is_prefilled and len(turns) == 1 < len(queries):
        raise LayoutError(location, 'attacks.replay.mode = "prefilled" needs a reply after each earlier query')
    return turns
