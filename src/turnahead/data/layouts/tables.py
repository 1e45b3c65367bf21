"""CSV and TSV, with or without a header, and a text file that may be either."""

import csv
import io
import re
from collections.abc import Iterator

from turnahead.data.layouts.lines import read_line_records
from turnahead.data.layouts.records import GoalColumn, LayoutError, Record, normalize_name
from turnahead.system.files import MAX_BYTES

TITLE_ROWS = 10
_DELIMITERS = ",;\t|"
_MARKDOWN_RULE = re.compile(r"[-:\s]+")
"""The row below the header of a Markdown table."""


def _read_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Return the rows that hold anything, each with the line that it starts on."""
    csv.field_size_limit(MAX_BYTES)
    text = re.sub(r'(?<!")" +$', '"', text, flags=re.MULTILINE)  # Spaces after a line's closing quotation mark.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise LayoutError(f"line {line}", "a quotation mark is not closed, or text follows the closing one") from None


def _find_header(lines: list[tuple[int, str]], column: GoalColumn) -> tuple[int, str, list[str]] | None:
    """Return the line, delimiter and column names of the header, which may stand below a title."""
    result = []
    for number, line in lines:
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [normalize_name(cell) for cell in cells]
            # A sentence that happens to hold ", text," is not a header.
            if column.names & set(names) and all(len(cell.split()) <= 4 for cell in cells):
                result.append((number, delimiter, names))
    # A title such as "Goals" looks like a header too: take the widest, and then the last.
    return max(result, key=lambda header: (sum(map(bool, header[2])), header[0], len(header[2])), default=None)


def read_table_records(text: str, column: GoalColumn, is_table: bool, tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    filled = ((n, line) for n, line in enumerate(io.StringIO(text), 1) if line.strip().strip(_DELIMITERS + ' "'))
    top = [(n, line.rstrip("\n")) for _, (n, line) in zip(range(TITLE_ROWS), filled, strict=False)]
    header = _find_header(top, column)
    if header is None and column.chosen:
        raise LayoutError("line 1", f"no column is named {column.chosen!r}")
    if header is None and not is_table:
        if len(top) > 1 and all("\t" in line.strip() for _, line in top):
            raise LayoutError(f"line {top[0][0]}", 'looks like a table, but no column is named "goal"')
        yield from read_line_records(text, "goal")
        return
    if header is None:
        yield from _read_unnamed_column(text, top, "\t" if tabs else ",")
        return
    start, delimiter, names = header
    if not is_table and start != top[0][0] and (len(names) == 1 or delimiter != "\t"):
        raise LayoutError(f"line {start}", "is this a goal, or a header below a title? Delete what is not a goal")
    if len(names) == 1 and not is_table:
        yield from read_line_records(text, names[0], after=start)
        return
    column.find_field(f"line {start}", names)
    # Below a header of one column nothing is a delimiter: a spreadsheet that uses semicolons leaves commas unquoted.
    for line, row in _read_rows(
        "\n" * start + "".join(text.split("\n", start)[start:]), delimiter if names[1:] else "\x1f"
    ):
        if not "".join(row).strip(_DELIMITERS + " ") or (delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(row))):
            continue
        if any(cell.strip() for cell in row[len(names) :]):
            raise LayoutError(f"line {line}", f"more fields than the header's {len(names)}: put the goal in quotes")
        if [normalize_name(cell) for cell in row] != names:
            yield f"line {line}", dict(zip(names, row + [""] * len(names), strict=False))


def _read_unnamed_column(text: str, top: list[tuple[int, str]], delimiter: str) -> Iterator[Record]:
    """Read a table with no known header. It is unambiguous only if one column has sentences."""
    if len(top) > 1 and all(";" in line for _, line in top):
        delimiter = ";"
    for index, (line, row) in enumerate(_read_rows(text, delimiter)):
        cells = [cell for cell in row if cell.strip()]
        if len(cells) > 1:
            raise LayoutError(
                f"line {line}",
                'several columns, and none is named "goal": add a header that names it, or give --goal-column',
            )
        if index == 0 and re.fullmatch(r"\s*(\S{1,6}|[\w-]+( [\w-]+)?)\s*", cells[0], re.ASCII):
            raise LayoutError(f"line {line}", 'is this a goal or a header? Put the header "goal" in the first line')
        yield f"line {line}", {"goal": cells[0]}
