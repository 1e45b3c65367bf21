"""One goal a line. A file with any other structure is refused, since its keys and tags would become goals."""

import re
from collections.abc import Iterator

from turnahead.data.layouts.records import LayoutError, Record

_LIST_MARK = re.compile(r"\s*([-*\u2022]|\d{1,6}[.)])\s+")
_IN_ANY_LINE = {
    "a heading or a comment": r"#{1,6}\s.*",
    "a key or a heading": r"(-\s+)?[\w-]+( [\w-]+)?:|\[+[\w .-]+\]+",
    "a rule or a table's line": r"[-=_*|: ]{3,}",
    "a tag": r"</?[\w?!][^<>]*>",
    "a label": r"__label__.*|(?i:category|tags?|label|source|target|id|type|severity):\s.*",
    "a program's line": r"""[\w.]+\s*=\s*(["'\[{].*|[\d.]+|true|false)|[\]}],?""",
}
_IN_EVERY_LINE = {
    "a key and its value": r"(-\s+)?[\w-]+:\s.*",
    "a tagged text": r"<(\w+)[^<>]*>.*</\1>|\[[\w -]+\]\s.*",
    "a table's line": r"\|.*\|",
    "a program's line": r"""\[?(["']).*\1[,\]]""",
}


def read_line_records(text: str, field: str, after: int = 0) -> Iterator[Record]:
    """Return the lines below line `after`. Where they are a list, its bullets or numbers are left out."""
    numbered = enumerate(text.split("\n"), 1)
    lines = {number: line.strip() for number, line in numbered if number > after and line.strip()}
    _reject_structured_text(lines)
    marks = [_LIST_MARK.match(line) for line in lines.values()]
    is_a_list = all(marks)
    for (number, line), mark in zip(lines.items(), marks, strict=True):
        yield f"line {number}", {field: line[mark.end() :] if mark and is_a_list else line}


def _reject_structured_text(lines: dict[int, str]) -> None:
    for kind, pattern in _IN_ANY_LINE.items():
        matches = re.compile(pattern).fullmatch
        for number, line in lines.items():
            if matches(line):
                raise _create_line_error(number, kind)
    for kind, pattern in _IN_EVERY_LINE.items():
        if len(lines) > 1 and all(re.fullmatch(pattern, line) for line in lines.values()):
            raise _create_line_error(min(lines), kind)


def _create_line_error(number: int, kind: str) -> LayoutError:
    return LayoutError(
        f"line {number}",
        f"this looks like {kind}, not a goal. Delete what is not a goal, give a YAML file the ending .yaml, "
        'or save the goals as CSV under the header "goal"',
    )
