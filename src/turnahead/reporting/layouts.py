"""The title, the tables and the sentences of each workflow's report."""

from collections.abc import Callable
from dataclasses import dataclass

from turnahead.checks.verdict import Verdict
from turnahead.config import profiles
from turnahead.reporting import own_model_tables, tables
from turnahead.reporting.arms import build_arm_table, compares_defenses
from turnahead.reporting.paper_tables import build_paper_tables
from turnahead.reporting.tables import Table
from turnahead.results.schema import Results

type _Section[T] = Callable[[Results, Verdict], list[T]]


@dataclass(frozen=True)
class ReportLayout:
    subject: str
    """It is followed by the defender's name. It is empty if the report is about a profile."""
    build_main_tables: _Section[Table]
    """They follow the summary."""
    build_detail_tables: _Section[Table]
    build_terminal_tables: _Section[Table]
    build_export_tables: _Section[Table]
    """For LaTeX and for a model card."""
    list_sentences: _Section[str]


def _build_own_model_tables(results: Results, verdict: Verdict) -> list[Table]:
    if verdict.expected:
        return tables.build_main_tables(results, verdict)
    attacks, *side_effects = own_model_tables.build_metric_tables(results) or [Table("", [], [])]
    candidates = [attacks, tables.build_category_table(results), own_model_tables.build_change_table(results, verdict)]
    candidates += [*side_effects, own_model_tables.build_score_table(results)]
    if results.pairs:
        candidates += [own_model_tables.build_scale_table(results), tables.build_reply_effect_table(results)]
    if results.agreement:
        candidates.append(tables.build_agreement_table(results.agreement))
    return [table for table in candidates if table.rows]


def _build_own_model_terminal_tables(results: Results, verdict: Verdict) -> list[Table]:
    return [*own_model_tables.build_metric_tables(results), *_build_agreement_tables(results)]


def _build_agreement_tables(results: Results) -> list[Table]:
    return [tables.build_agreement_table(results.agreement)] if results.agreement else []


def _create_own_model_layout(subject: str, describe_next_step: Callable[[Results, Verdict], str]) -> ReportLayout:
    def list_sentences(results: Results, verdict: Verdict) -> list[str]:
        next_step = describe_next_step(results, verdict)
        if results.settings.get("pilot"):
            next_step = "Next: run the same command without --pilot."
        return [*verdict.reasons, *results.notes, next_step]

    return ReportLayout(
        subject,
        _build_own_model_tables,
        lambda results, verdict: [own_model_tables.build_pair_table(results), *tables.build_detail_tables(results)],
        _build_own_model_terminal_tables,
        _build_own_model_tables,
        list_sentences,
    )


def _build_reproduction_tables(results: Results, verdict: Verdict, with_paper: bool = True) -> list[Table]:
    if compares_defenses(results):
        return [build_arm_table(results, verdict)]
    return [*build_paper_tables(results, verdict, with_paper), *_build_agreement_tables(results)]


def _build_reproduction_exports(results: Results, verdict: Verdict) -> list[Table]:
    overview = [build_arm_table(results, verdict)] if compares_defenses(results) else []
    overview += build_paper_tables(results, verdict, with_paper=False)
    effects = tables.build_effect_table(results, verdict, only=tables.OF_TABLE_1)
    return [*overview, *tables.build_main_tables(results, verdict), effects]


def _build_reproduction_details(results: Results, verdict: Verdict) -> list[Table]:
    papers_tables = tables.build_main_tables(results.model_copy(update={"agreement": None}), verdict)
    *details, environment = tables.build_detail_tables(results)
    effects, categories = tables.build_effect_table(results, verdict), tables.build_category_table(results)
    return [*papers_tables, effects, categories, *details, tables.build_choice_table(results), environment]


LAYOUTS = {
    "reproduce": ReportLayout(
        "",
        _build_reproduction_tables,
        _build_reproduction_details,
        lambda results, verdict: _build_reproduction_tables(results, verdict, results.profile == profiles.PAPER),
        _build_reproduction_exports,
        lambda results, verdict: [*results.notes, *verdict.reasons],
    ),
    "audit": _create_own_model_layout("the audit", own_model_tables.describe_step_after_audit),
    "harden": _create_own_model_layout("the hardening", own_model_tables.describe_step_after_hardening),
}
"""By `Results.workflow`."""
