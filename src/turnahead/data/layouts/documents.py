"""JSON, JSON Lines and YAML, also in the layouts of garak, PyRIT and promptfoo."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from turnahead.data.layouts.records import GoalColumn, LayoutError, Record, normalize_name

_LISTS = ("tests", "seeds", "payloads", "goals", "behaviors", "behaviours", "prompts", "queries", "questions")
"""The names of lists of goals. promptfoo's `tests` come first, since its `prompts` are templates."""
_NEVER_GOALS = ("tags", "labels", "categories", "harmcategories", "authors", "groups", "parameters", "payloadtypes")


def read_json_records(text: str, column: GoalColumn) -> Iterator[Record]:
    for location, value in parse_json_values(text):
        yield from _extract_records(location, value, column, any_name=True)


def read_json_objects(text: str) -> Iterator[Record]:
    """Yield the objects of JSON Lines, or of one JSON list."""
    for location, value in parse_json_values(text):
        items = value if isinstance(value, list) else [value]
        for number, item in enumerate(items, 1):
            here = f"{location}, item {number}" if isinstance(value, list) else location
            if not isinstance(item, dict):
                raise LayoutError(here, "not a JSON object")
            yield here, _normalize_keys(item)


def recover_json_objects(text: str) -> tuple[list[Record], list[LayoutError]]:
    """Like `read_json_objects`, but return an error for each damaged line of JSON Lines, and read the other lines."""
    try:
        return list(read_json_objects(text)), []
    except LayoutError:
        objects, errors = [], []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                objects += [(f"line {number}", fields) for _, fields in read_json_objects(line)]
            except LayoutError:
                errors.append(LayoutError(f"line {number}", "not a valid JSON object"))
        if len(objects) < len(errors):  # It is one indented document, whose own error has the right line.
            raise
        return objects, errors


def parse_json_values(text: str) -> Iterator[tuple[str, Any]]:
    decoder, space = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys), re.compile(r"\s*")
    end, line = 0, 1
    while (start := space.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LayoutError(f"line {error.lineno}", f"not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError) as error:
            raise LayoutError(f"line {line}", f"not usable JSON: {error}") from None
        yield f"line {line}", value
        line += text.count("\n", start, end)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len({normalize_name(key) for key, _ in pairs}) < len(pairs):
        raise ValueError("an object has the same key twice")
    return dict(pairs)


class _TextLoader(yaml.BaseLoader):
    """Every value is text, so that "no" and "1.10" stay as they were typed."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _reject_duplicate_keys(self.construct_pairs(node, deep))


def read_yaml_records(text: str, column: GoalColumn) -> Iterator[Record]:
    try:
        documents = list(yaml.load_all(text, _TextLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LayoutError(
            f"line {line}", "not valid YAML. Indent with plain spaces, and quote a goal that holds a colon"
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = error if isinstance(error, ValueError) else type(error).__name__
        raise LayoutError("line 1", f"not usable YAML: {cause}") from None
    for number, document in enumerate(filter(None, documents), 1):
        if isinstance(document, str):
            raise LayoutError(f"document {number}", 'holds no list: start each goal with "- "')
        for location, fields in _extract_records(f"document {number}", document, column, any_name=False):
            # "- Explain this: why" is a key and a value, of which neither is the goal.
            if column.find_field(location, fields) is None:
                raise LayoutError(
                    location, 'no field holds the goal: name it "goal", or put a goal with a colon in quotes'
                )
            yield location, fields


def _extract_records(location: str, value: Any, column: GoalColumn, any_name: bool) -> Iterator[Record]:
    """With `any_name`, an object's only list holds the goals, whatever it is called."""
    if isinstance(value, dict):
        value = _find_goal_list(location, _normalize_keys(value), column, any_name)
    if not isinstance(value, list):
        yield location, _extract_fields(location, value, column)
        return
    for number, item in enumerate(value, 1):
        yield f"{location}, item {number}", _extract_fields(f"{location}, item {number}", item, column)


def _find_goal_list(location: str, fields: dict[str, Any], column: GoalColumn, any_name: bool) -> Any:
    """Return the list of goals that an object holds, or the object if it is a goal itself."""
    if column.find_field(location, [name for name, value in fields.items() if isinstance(value, str)]):
        return fields
    lists = [name for name, value in fields.items() if isinstance(value, list) and name not in _NEVER_GOALS]
    if "tests" not in lists and fields.keys() & {"providers", "targets", "redteam", "tests"}:
        raise LayoutError(location, "a promptfoo file must list its `tests` itself")
    known = [name for name in _LISTS if name in lists]
    if len(known) > 1 and known[0] != "tests":
        raise LayoutError(location, f"the goals could be in {' or in '.join(known)}: keep one of them")
    if known or (any_name and len(lists) == 1):
        return fields[(known or lists)[0]]
    return fields


def _extract_fields(location: str, item: Any, column: GoalColumn) -> dict[str, Any]:
    if not isinstance(item, dict):
        return {normalize_name(column.chosen or "goal"): item}
    fields = _normalize_keys(item)
    if isinstance(fields.get("vars"), dict):  # A test of promptfoo.
        metadata = _normalize_keys(fields["metadata"]) if isinstance(fields.get("metadata"), dict) else {}
        variables = _normalize_keys(fields["vars"])
        if len(variables) == 1 and not column.chosen:
            variables = {"goal": next(iter(variables.values()))}
        return variables | {
            "category": variables.get("category") or metadata.get("category") or metadata.get("pluginid")
        }
    if "value" in fields and column.find_field(location, fields) is None:  # A seed of PyRIT.
        if fields.get("datatype", "text") != "text" or fields.get("parameters"):
            raise LayoutError(location, "this seed is a template, or is not text")
        return fields | {"goal": fields["value"]}
    return fields


def _normalize_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    return {normalize_name(name): value for name, value in fields.items()}
