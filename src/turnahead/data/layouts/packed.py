"""Workbooks and Parquet files, whose contents are compressed."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from turnahead.data.layouts.records import GoalColumn, LayoutError, Record, normalize_name
from turnahead.data.layouts.tables import TITLE_ROWS
from turnahead.system.files import MAX_BYTES

_MAX_UNPACKED = 4 * MAX_BYTES
_TOO_LARGE = f"unpacked, it is larger than the limit of {_MAX_UNPACKED // 2**20} MiB"


def read_workbook_records(path: Path, column: GoalColumn) -> Iterator[Record]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED:
                raise LayoutError("as a whole", _TOO_LARGE)
        workbook = load_workbook(path, data_only=True)
    except zipfile.BadZipFile, KeyError, ValueError, SyntaxError:
        raise LayoutError(
            "as a whole", "not an Excel workbook. Save it as .xlsx without a password, or as CSV"
        ) from None
    sheets = {sheet.title: list(sheet.values) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    headers = {title: header for title, rows in sheets.items() if (header := _find_header(rows, column))}
    if not headers:
        raise LayoutError(
            "row 1", f'no column is named "{column.chosen or "goal"}": name one so, or give --goal-column'
        )
    if len(headers) > 1:
        raise LayoutError(f"sheets {' and '.join(headers)}", "each has goals: put them in one sheet")
    ((title, (start, names)),) = headers.items()
    column.find_field(f"row {start}", names)
    for number, row in enumerate(sheets[title][start:], start + 1):
        if any(cell is not None and str(cell).strip() for cell in row):
            yield f"row {number}", dict(zip(names, row, strict=True))


def _find_header(rows: list[tuple[object, ...]], column: GoalColumn) -> tuple[int, list[str]] | None:
    """Return the number and the names of the header, which may stand below a title."""
    named = [(number, [normalize_name(cell or "") for cell in row]) for number, row in enumerate(rows[:TITLE_ROWS], 1)]
    result = [(number, names) for number, names in named if column.names & set(names)]
    return max(result, key=lambda header: (sum(map(bool, header[1])), header[0]), default=None)


def read_parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    number = 0
    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > _MAX_UNPACKED:
                raise LayoutError("as a whole", _TOO_LARGE)
            for batch in file.iter_batches(batch_size=1024):
                for row in batch.to_pylist():
                    number += 1
                    yield f"row {number}", {normalize_name(name): value for name, value in row.items()}
    except pyarrow.ArrowException:
        raise LayoutError("as a whole", "not a Parquet file") from None
