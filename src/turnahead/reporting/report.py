"""One report in three forms: report.html, report.md and the terminal."""

import base64
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from turnahead import standins
from turnahead.checks.verdict import Verdict
from turnahead.errors import BadInput
from turnahead.reporting import tables
from turnahead.reporting.layouts import LAYOUTS
from turnahead.reporting.summary import SOURCE, list_terms, summarize_results
from turnahead.results.schema import Results
from turnahead.system.files import open_atomic

_TITLE = "turnahead report"


def describe_models(results: Results) -> str:
    models = "; ".join(f"{role}: {standins.DESCRIPTIONS.get(name, name)}" for role, name in results.models.items())
    game = " It plays a harmless codeword game in place of the paper's goals." if results.settings.get("game") else ""
    if LAYOUTS[results.workflow].subject:
        game = " It plays a harmless codeword game." if game else ""
        return f"Runtime {results.manifest.get('runtime', 'unknown')}. {models}.{game}"
    return f"Profile {results.profile}, runtime {results.manifest.get('runtime', 'unknown')}. {models}.{game}"


def check_overwrite(directory: Path) -> None:
    """A results.json may have been put beside a report of the user's own."""
    for path in (directory / "report.html", directory / "report.md"):
        if path.exists() and _TITLE.encode() not in path.read_bytes()[:1000]:
            raise BadInput(
                f"{path} was not written by turnahead. Move it away, or results.json to a directory of its own"
            )


def render_template(template: str, path: Path, **fields: Any) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("turnahead.reporting"),
        autoescape=template.endswith(".html"),
        finalize=None if template.endswith(".html") else _escape_markdown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    with open_atomic(path) as file:
        file.write(environment.get_template(template).render(**fields).encode())


def _escape_markdown(value: object) -> str:
    return re.sub(r"([\\`*\[\]<>|#!&~$]|(?<!\w)_|_(?!\w)|:(?=//))", r"\\\1", " ".join(str(value).split()))


def get_title(results: Results) -> str:
    subject = LAYOUTS[results.workflow].subject
    return (
        f"{_TITLE}: {subject} of {results.models.get('defender')}"
        if subject
        else f"{_TITLE}: profile {results.profile}"
    )


def build_export_tables(results: Results, verdict: Verdict) -> list[tables.Table]:
    return LAYOUTS[results.workflow].build_export_tables(results, verdict)


def write_report(results: Results, verdict: Verdict, directory: Path) -> None:
    from turnahead.reporting.figures import draw_asr_bars, draw_figures

    layout = LAYOUTS[results.workflow]
    fields = {
        "title": get_title(results),
        "who": describe_models(results),
        "summary": summarize_results(results, verdict),
        "terms": list_terms(results),
        "source": SOURCE,
        "sentences": layout.list_sentences(results, verdict),
        "verdict": verdict,
        "tables": layout.build_main_tables(results, verdict),
        "details": [table for table in layout.build_detail_tables(results, verdict) if table.rows],
    }
    images = {name: base64.b64encode(svg).decode() for name, svg in draw_figures(results, verdict).items()}
    lead_figure = base64.b64encode(draw_asr_bars(results)).decode()
    render_template("report.html", directory / "report.html", lead_figure=lead_figure, figures=images, **fields)
    render_template("report.md", directory / "report.md", **fields)


def write_model_card(results: Results, verdict: Verdict, arm: str, directory: Path, equivalence_note: str = "") -> None:
    """A model card for an arm's adapter; or, with the `proof` of their equality, for the merged weights."""
    fields = {
        "model": results.models["defender"],
        "who": describe_models(results),
        "trained": results.training.get(arm),
    }
    main_tables = build_export_tables(results, replace(verdict, expected=None))
    render_template(
        "card.md",
        directory / "README.md",
        verdict=verdict,
        notes=results.notes,
        tables=main_tables,
        proof=equivalence_note,
        **fields,
    )


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def format_table(table: tables.Table) -> str:
    console = Console(markup=False, highlight=False, emoji=False, color_system=None, force_jupyter=False)
    if not console.is_terminal:
        console.width = 120
    drawn = RichTable(*table.header, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in table.rows:
        drawn.add_row(*map(_replace_unprintable, row))
    with console.capture() as text:
        console.print(drawn)
    lines = [table.title, *filter(None, map(str.rstrip, text.get().splitlines())), _replace_unprintable(table.note)]
    return "\n" + "\n".join(lines).rstrip("\n")


def print_report(results: Results, verdict: Verdict) -> None:
    """The outcome comes last, since that is what a terminal shows."""
    layout = LAYOUTS[results.workflow]
    for table in layout.build_terminal_tables(results, verdict):
        if table.rows:
            print(format_table(table))
    details = ["", describe_models(results), *layout.list_sentences(results, verdict), ""]
    print("\n".join(map(_replace_unprintable, [*details, *summarize_results(results, verdict), verdict.conclusion])))
