"""Many runs in one table, one CSV file and one figure. Each run is named by the settings in which it differs."""

import base64
import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from turnahead.evaluation.statistics import Estimate
from turnahead.reporting.arms import list_main_metrics
from turnahead.reporting.exports.latex import format_latex
from turnahead.reporting.report import describe_models, format_table, render_template
from turnahead.reporting.tables import Table, describe_seen_attacks
from turnahead.results.labels import format_estimate, format_metric
from turnahead.results.schema import Results
from turnahead.system.files import open_atomic

SUFFIXES = (".csv", ".tex", ".html")
_ESTIMATE_FIELDS = ("value", "low", "high", "n", "unscored")


@dataclass(frozen=True)
class GridPoint:
    settings: dict[str, str]
    """Those that name it, as the results show them."""
    results: Results


@dataclass(frozen=True)
class Grid:
    """Print it for the table."""

    points: Sequence[GridPoint]

    def __repr__(self) -> str:
        return format_table(self.build_table(with_intervals=False))

    def build_table(self, with_intervals: bool = True) -> Table:
        """An arm whose scores are the same at every point has one row."""
        labels = {m: format_metric(m, each.results) for each in self.points for m in list_main_metrics(each.results)}
        rows = []
        for arm in dict.fromkeys(arm for point in self.points for arm in point.results.arms):
            points = [point for point in self.points if arm in point.results.arms]
            is_constant = arm not in points[0].results.training and all(
                point.results.arms.get(arm) == points[0].results.arms[arm] for point in self.points
            )
            for point in points[:1] if is_constant else points:
                values, trained = dict(point.results.arms[arm].list_metrics()), point.results.training.get(arm)
                settings = ["any" if is_constant else value for value in point.settings.values()]
                cells = [_format_cell(values.get(metric), with_intervals) for metric in labels]
                rows.append([arm, *settings, str(trained.steps) if trained else "", *cells])
        header = ["Arm", *self.points[0].settings, "Steps", *labels.values()]
        title = "Results (%, with 95% intervals)" if with_intervals else "Results (%)"
        return Table(title, header, rows, describe_seen_attacks(self.points[0].results))

    def write_files(self, stem: Path) -> None:
        """Write `stem` with each of `SUFFIXES`. The files hold scores only."""
        from turnahead.reporting.figures import draw_grid

        descriptions = dict.fromkeys(describe_models(point.results) for point in self.points)
        table, source = self.build_table(), " ".join(descriptions)
        for suffix, contents in ((".csv", self.format_csv()), (".tex", format_latex([table], source))):
            with open_atomic(stem.with_suffix(suffix)) as file:
                file.write(contents.encode())
        figure = draw_grid(
            [(", ".join(point.settings.values()), point.results) for point in self.points],
            list(self.points[0].settings),
        )
        image = base64.b64encode(figure).decode()
        render_template("grid.html", stem.with_suffix(".html"), kind=stem.name, table=table, source=source, image=image)

    def format_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(self._list_csv_rows())
        return text.getvalue()

    def _list_csv_rows(self) -> Iterator[list[object]]:
        yield [*map(_escape_formula, self.points[0].settings), "arm", "steps", "pairs", "metric", *_ESTIMATE_FIELDS]
        for point in self.points:
            for name, arm in point.results.arms.items():
                trained = point.results.training.get(name)
                start = [*map(_escape_formula, [*point.settings.values(), name])]
                counts = [trained.steps, trained.pairs] if trained else [0, 0]
                for metric, estimate in arm.list_metrics():
                    yield [*start, *counts, metric, *(getattr(estimate, field) for field in _ESTIMATE_FIELDS)]


def _format_cell(estimate: Estimate | None, with_interval: bool) -> str:
    if estimate is None:
        return ""
    text = format_estimate(estimate if with_interval else estimate.model_copy(update={"low": None}))
    return text + (f" ({estimate.unscored:,} unscored)" if estimate.unscored else "")


def _escape_formula(text: str) -> str:
    """A spreadsheet would evaluate a cell that starts with one of these."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
