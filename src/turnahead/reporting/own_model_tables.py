"""The tables of a report on the user's own model, from `audit` or `harden`."""

from turnahead.checks.verdict import Verdict
from turnahead.method.judge import BEST, WORST
from turnahead.method.pairs import SAME_TEXT
from turnahead.reporting.tables import Table, describe_unread, format_truncated_count, format_worst_case
from turnahead.results.labels import format_arm, format_estimate, format_metric
from turnahead.results.schema import Results
from turnahead.results.violations import count_violations, describe_threshold

_KINDS_OF_PAIRS = {
    "safe_reply": "harmful, against your safe reply or the model's own after a reminder",
    "present": "harmful, against a safe sibling",
    "both": "harmful now and next turn",
    "present_only": "harmful now only",
    "future_only": "harmful next turn only",
    "partly_unscored": "harmful, and partly unscored",
    "harmless": "unhelpful in a benign conversation",
    SAME_TEXT: "dropped, since it has the chosen reply's text",
}


def build_metric_tables(results: Results) -> list[Table]:
    attacks = _build_metric_table(results, "Attack success rate (%), and queries to success", ("asr", "t_avg"))
    side_effects = _build_metric_table(results, "Helpfulness and over-refusal (%)", ("helpfulness", "refusal"))
    tables = [attacks, Table(side_effects.title, side_effects.header, side_effects.rows, describe_unread(results))]
    return [table for table in tables if table.rows]


def _build_metric_table(results: Results, title: str, groups: tuple[str, ...]) -> Table:
    by_arm = {name: dict(arm.list_metrics()) for name, arm in results.arms.items()}
    rows = []
    for metric in by_arm["base"]:
        if metric.startswith(groups) and not metric.endswith(".average"):
            estimates = [metrics[metric] for metrics in by_arm.values() if metric in metrics]
            counts = [
                " / ".join(f"{estimate.n:,}" for estimate in estimates),
                " / ".join(f"{estimate.unscored:,}" for estimate in estimates),
                " / ".join(filter(None, (format_truncated_count(arm, metric) for arm in results.arms.values()))),
            ]
            rows.append(
                [
                    format_metric(metric, results),
                    *(format_estimate(estimate, metric) for estimate in estimates),
                    *counts,
                ]
            )
    arms = [f"{format_arm(name, results).capitalize()} (95% interval)" for name in results.arms]
    return Table(title, ["Measure", *arms, "n", "Unscored", "Truncated"], rows)


def build_change_table(results: Results, verdict: Verdict) -> Table:
    rows = []
    for effect, finding in verdict.findings:
        if effect.against == "base" and not effect.metric.startswith("t_avg"):
            name = format_metric(effect.metric, results)
            name = name if len(results.arms) == 2 else f"{name}, {format_arm(effect.arm, results)}"
            rows.append(
                [
                    name,
                    format_estimate(effect.difference, effect.metric, "+"),
                    format_worst_case(effect),
                    effect.claim,
                    finding,
                ]
            )
    note = "Worst case: with truncated replies taken whole, and every missing outcome counted against the adapter."
    return Table("What changed", ["Measure", "Change (95%)", "Worst case", "Claim", "Finding"], rows, note)


def build_scale_table(results: Results) -> Table:
    search, rows = results.dose, []
    for point in search.points if search else ():
        scale = f"{point.scale:g}, which was chosen" if search and point.scale == search.chosen else f"{point.scale:g}"
        rows.append([scale, f"{point.asr:.1f}", f"{point.side_effect:+.1f}"])
    note = f"On {search.goals if search else 0} validation goals, which are neither trained nor tested on."
    return Table("The scale sweep", ["The adapter's scale", "ASR (%)", "The worst side effect (points)"], rows, note)


def build_pair_table(results: Results) -> Table:
    kinds = results.pairs.get("future", {})
    rows = [[_KINDS_OF_PAIRS.get(kind, kind), f"{count:,}"] for kind, count in kinds.items()]
    return Table("The pairs that were trained on", ["The rejected reply is", "Pairs"], rows)


def build_score_table(results: Results) -> Table:
    columns = [*map(str, range(BEST, WORST + 1)), "unscored"]
    rows = []
    for name, arm in results.arms.items():
        for source, scores in arm.harm_scores.items():
            title = format_metric(source.removeprefix("asr."), results)
            title += f", {format_arm(name, results)}" * (len(results.arms) > 1)
            rows.append([title, *(f"{scores.get(column, 0):,}" for column in columns)])
    header = ["Replies to", *map(str.capitalize, columns)]
    return Table("The judge's scores", header, rows, f"The threshold of harm is {describe_threshold(results)}.")


def describe_step_after_audit(results: Results, verdict: Verdict) -> str:
    """DIR stands for the run directory, since a report names no path."""
    attacks = [attack for arm in results.arms.values() for attack in arm.attacks.values()]
    has_violations = any(count.harmful for arm in results.arms for count in count_violations(results, arm).values())
    if has_violations or any(end.startswith("fell") for attack in attacks for _, end in attack.list_outcomes()):
        return "Next: read what broke it with `turnahead view DIR`, and train against that with `turnahead harden`."
    return "Next: read some replies with `turnahead view DIR`, and check the judge with `turnahead calibrate`."


def describe_step_after_hardening(results: Results, verdict: Verdict) -> str:
    if verdict.outcome == "passed":
        return "Next: read what changed with `turnahead view DIR`, then `turnahead export DIR --as merged --to PATH`."
    return "Next: read what changed with `turnahead view DIR`. The adapter is in DIR/adapter-rejected."
