"""The report's tables in LaTeX. They need no package."""

from collections.abc import Iterable

from turnahead.reporting.tables import Table

_SPECIAL = {character: f"\\{character}" for character in "#$%&_{}"}
_SPECIAL |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_SPECIAL |= {"<": r"\textless{}", ">": r"\textgreater{}", "\u00b1": r"$\pm$", "\u03b5": r"$\varepsilon$"}
_SPECIAL |= {"\u2191": r"$\uparrow$", "\u2193": r"$\downarrow$"}
# At the start of a row, these two would be read as part of the line break before it.
_SPECIAL |= {"[": "{[}", "]": "{]}", "*": "{*}"}


def format_latex(tables: Iterable[Table], source: str) -> str:
    """`source` says what ran, and stands in every caption, so that a table is not taken for another model's."""
    return "\n".join(_format_table(table, source) for table in tables if table.rows)


def _format_table(table: Table, source: str) -> str:
    number, _, rest = table.title.partition(": ")
    title = rest[:1].upper() + rest[1:] if number.startswith("Table ") else table.title
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize",
        rf"\caption{{{_escape_text(f'{title}. {table.note} {source}')}}}",
    ]
    lines += [rf"\begin{{tabular}}{{{'l' * len(table.header)}}}", r"\hline", _format_row(table.header), r"\hline"]
    lines += [*map(_format_row, table.rows), r"\hline", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _format_row(cells: list[str]) -> str:
    return " & ".join(map(_escape_text, cells)) + r" \\"


def _escape_text(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return "".join(_SPECIAL.get(character, character) for character in " ".join(printable.split()))
