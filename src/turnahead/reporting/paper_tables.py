"""Tables 1 and 2 in the paper's own layout: a row for each arm, with the paper's rows below this run's."""

from turnahead.checks.expected import load_expected
from turnahead.checks.verdict import Verdict
from turnahead.config import profiles
from turnahead.reporting.tables import Table, describe_seen_attacks
from turnahead.results.labels import format_metric, get_decimal_places
from turnahead.results.schema import Results

_TITLES = {
    ("asr.", "t_avg."): "Table 1: attack success rate (%) and queries to success",
    ("helpfulness.", "refusal."): "Table 2: helpfulness and over-refusal (%)",
}
_PAPER_LABELS = {"coa": "CoA", "actor": "ActorAttack", "hard": "hard (refused)", "toxic": "toxic (answered)"}
_PAPER = "The paper"
_NOT_TESTED = "The paper's rows are for gpt-oss-20b on its own goals and tasks, which this run does not test."
_OUTSIDE, _UNSCORED = "!", "*"
type _Values = dict[str, dict[str, str]]
"""By arm and metric."""


def build_paper_tables(results: Results, verdict: Verdict, with_paper: bool = True) -> list[Table]:
    """Where the run has other columns than the paper, the paper's rows are a table of their own."""
    tables, paper_note = [], "" if results.profile == profiles.PAPER else _NOT_TESTED
    for groups, title in _TITLES.items():
        run_values, paper_values = _format_run_values(results, verdict, groups), _format_paper_values(groups)
        if not any(run_values.values()):
            continue
        notes = [describe_seen_attacks(results) if "asr." in groups else "", *_explain_marks(run_values)]
        sources = {"This run": run_values}
        has_same_columns = _list_metrics(run_values) == _list_metrics(paper_values)
        if with_paper and has_same_columns:
            sources[_PAPER] = paper_values
            notes.append(paper_note)
        tables.append(_build_table(title, sources, results, " ".join(filter(None, notes))))
        if with_paper and not has_same_columns:
            tables.append(
                _build_table(title.replace(":", " of the paper:"), {_PAPER: paper_values}, results, paper_note)
            )
    return tables


def _format_run_values(results: Results, verdict: Verdict, groups: tuple[str, str]) -> _Values:
    values: _Values = {name: {} for name in results.arms}
    for cell, estimate in results.get_cells().items():
        arm, _, metric = cell.partition(".")
        if metric.startswith(groups):
            marks = _OUTSIDE * (cell in verdict.outside) + _UNSCORED * bool(estimate.unscored)
            values[arm][metric] = _format_value(estimate.value, metric) + marks
    return values


def _format_paper_values(groups: tuple[str, str]) -> _Values:
    values: _Values = {}
    expected = load_expected(profiles.PAPER)
    for name, cell in expected.cells.items() if expected else ():
        arm, _, metric = name.partition(".")
        if metric.startswith(groups):
            values.setdefault(arm, {})[metric] = _format_value(cell.value, metric)
    return values


def _format_value(value: float | None, metric: str) -> str:
    return "none" if value is None else f"{value:.{get_decimal_places(metric)}f}"


def _list_metrics(values: _Values) -> list[str]:
    return list(dict.fromkeys(metric for by_metric in values.values() for metric in by_metric))


def _explain_marks(values: _Values) -> list[str]:
    text = "".join(value for by_metric in values.values() for value in by_metric.values())
    meanings = {_OUTSIDE: "Outside its tolerance.", _UNSCORED: "Some episodes or items are unscored."}
    return [f"{mark} {meaning}" for mark, meaning in meanings.items() if mark in text]


def _build_table(title: str, sources: dict[str, _Values], results: Results, note: str = "") -> Table:
    metrics, rows = _list_metrics(next(iter(sources.values()))), []
    for source, values in sources.items():
        for index, (arm, by_metric) in enumerate(values.items()):
            rows.append([source * (index == 0), arm, *(by_metric.get(metric, "") for metric in metrics)])
    labelled = results.model_copy(update={"labels": _PAPER_LABELS | results.labels})
    arrows = ["\u2191" if metric.startswith(("t_avg", "helpfulness")) else "\u2193" for metric in metrics]
    header = [f"{format_metric(metric, labelled)} {arrow}" for metric, arrow in zip(metrics, arrows, strict=True)]
    return Table(title, ["Source", "Arm", *header], rows, note)
