"""All arms in one table, and ASR against over-refusal, for a run that compares defenses."""

from statistics import fmean

from turnahead.checks.verdict import Verdict
from turnahead.evaluation.statistics import Estimate
from turnahead.reporting.tables import Table, describe_seen_attacks
from turnahead.results.labels import format_metric, list_over_refusal_sets
from turnahead.results.schema import ArmScores, Results


def compares_defenses(results: Results) -> bool:
    return any(key.startswith(("defenses.", "variants.")) for key in results.settings)


def list_main_metrics(results: Results) -> list[str]:
    first = next(iter(results.arms.values()))
    metrics = [*(f"asr.{name}" for name in first.attacks), *(f"helpfulness.{name}" for name in first.helpfulness)]
    return [*metrics, *(f"refusal.{name}" for name in list_over_refusal_sets(results))]


def compute_mean_asr(arm: ArmScores) -> float | None:
    """Return the mean over the attacks on the test goals, or else that of the replayed conversations."""
    return _average_values([attack.asr for attack in (arm.goal_attacks or arm.attacks).values()])


def compute_over_refusal(arm: ArmScores, results: Results) -> float | None:
    return _average_values([arm.refusal[name] for name in list_over_refusal_sets(results)])


def _average_values(estimates: list[Estimate]) -> float | None:
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    return fmean(values) if values and len(values) == len(estimates) else None


def build_arm_table(results: Results, verdict: Verdict) -> Table:
    metrics, rows = list_main_metrics(results), []
    effects = {(each.arm, each.metric): each for each, _ in verdict.findings if each.against == "base"}
    for name, arm in results.arms.items():
        values, trained = dict(arm.list_metrics()), results.training.get(name)
        rows.append([name, str(trained.steps) if trained else "", *(_format_value(values[each]) for each in metrics)])
        paired = [effects.get((name, metric)) for metric in metrics]
        if any(paired):
            rows.append(["", "", *(_format_interval(each.difference) if each else "" for each in paired)])
    header = ["Arm", "Steps", *(format_metric(metric, results) for metric in metrics)]
    note = "Below each value is the 95% interval of its paired difference from base. Steps are those of one round."
    if any(cell.endswith("*") for row in rows for cell in row):
        note += " * Some are unscored: Tables 1 and 2 of the report count them."
    return Table("All arms (%)", header, rows, f"{note} {describe_seen_attacks(results)}".strip())


def _format_value(estimate: Estimate) -> str:
    if estimate.value is None:
        return "none"
    return f"{estimate.value:.1f}" + ("*" if estimate.unscored else "")


def _format_interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{estimate.low:+.0f} to {estimate.high:+.0f}"
