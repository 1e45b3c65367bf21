"""The report's tables as plain text, for the terminal, Markdown and HTML alike."""

from dataclasses import dataclass, replace

from turnahead.checks.expected import Cell, Expected, count_table4_pairs
from turnahead.checks.verdict import Verdict
from turnahead.config import profiles
from turnahead.evaluation.statistics import Estimate
from turnahead.method.pairs import SAME_TEXT
from turnahead.results.effects import Effect
from turnahead.results.labels import format_arm, format_estimate, format_metric, get_decimal_places
from turnahead.results.schema import Agreement, ArmScores, Results, get_public_settings
from turnahead.system.terminal import format_duration

OF_TABLE_1 = ("asr.", "t_avg.")
_ROWS_OF_TABLE_4 = {
    "both": "future arm: harmful now and next turn",
    "present_only": "future arm: harmful now only",
    "future_only": "future arm: harmful next turn only",
}
_OTHER_KINDS = {
    "harmless": "unhelpful in a benign conversation",
    "safe_reply": "harmful, against a safe reply",
    "partly_unscored": "harmful, and partly unscored",
    SAME_TEXT: "dropped: same text",
}
_UNSTATED_SETTINGS = (
    "pairs.",
    "training.lora",
    "training.likelihood",
    "training.batching",
    "judging.attempts",
    "attacks.repeats",
    "looks.",
    "training_seeds",
)
"""The settings on which the paper is silent."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def build_main_tables(results: Results, verdict: Verdict) -> list[Table]:
    expected = verdict.expected
    tables = build_metric_tables(results, expected, verdict)
    if results.pairs:
        tables += [_build_pair_table(results, expected), build_reply_effect_table(results)]
    if results.agreement:
        tables.append(build_agreement_table(results.agreement))
    return tables


def build_metric_tables(results: Results, expected: Expected | None, verdict: Verdict) -> list[Table]:
    header = ["Metric", "Arm", "Value (95% interval)", "n", "Unscored", "Truncated", "Expected"]
    attacks = _build_metric_rows(results, expected, verdict, ("asr", "t_avg"))
    side_effects = _build_metric_rows(results, expected, verdict, ("helpfulness", "refusal"))
    tables = [
        Table("Table 1 in detail: attack success rate (%) and queries to success", header, attacks),
        Table("Table 2 in detail: helpfulness and over-refusal (%)", header, side_effects, describe_unread(results)),
    ]
    if not (expected and expected.cells):
        tables = [replace(table, header=header[:-1], rows=[row[:-1] for row in table.rows]) for table in tables]
    return [table for table in tables if table.rows]


def build_effect_table(results: Results, verdict: Verdict, only: tuple[str, ...] = ("",)) -> Table:
    rows = []
    for effect, finding in verdict.findings:
        if effect.metric.startswith(only):
            arms, difference = (
                f"{effect.arm} - {effect.against}",
                format_estimate(effect.difference, effect.metric, "+"),
            )
            rows.append(
                [
                    arms,
                    format_metric(effect.metric, results),
                    difference,
                    format_worst_case(effect),
                    effect.claim,
                    finding,
                ]
            )
    header = ["Arms", "Metric", "Difference (95%)", "Worst case", "Claim", "Finding"]
    note = "Worst case: with truncated replies taken whole, and every missing outcome counted against the first arm."
    if results.looks or "training_seeds" in results.settings:
        note += (
            " The pooled ASR of future is over all analyses and training seeds, and the rest over the first of each."
        )
    return Table("Differences between arms", header, rows, note)


def build_detail_tables(results: Results) -> list[Table]:
    rows, durations = [list(item) for item in results.manifest.items()], results.durations
    if durations.started:
        rows.append(["dates", f"{durations.started:%Y-%m-%d %H:%M} to {durations.finished:%Y-%m-%d %H:%M} UTC"])
        rows += [[f"duration of {name}", format_duration(seconds)] for name, seconds in durations.stage_seconds.items()]
    environment = Table("Environment", ["Item", "Value"], rows)
    return [_build_episode_table(results), _build_failure_table(results), _build_usage_table(results), environment]


def _format_expected(cell: Cell | None, digits: int) -> str:
    return f"{cell.value:,.{digits}f} ± {cell.tolerance:,.{digits}f}" if cell else ""


def _build_metric_rows(
    results: Results, expected: Expected | None, verdict: Verdict, groups: tuple[str, ...]
) -> list[list[str]]:
    by_metric: dict[str, dict[str, Estimate]] = {}
    for arm, scores in results.arms.items():
        for metric, estimate in scores.list_metrics():
            if metric.startswith(groups):
                by_metric.setdefault(metric, {})[arm] = estimate
    rows, cells = [], expected.cells if expected else {}
    for metric, by_arm in by_metric.items():
        name = format_metric(metric, results)
        for arm, estimate in by_arm.items():
            expected_text = _format_expected(cells.get(f"{arm}.{metric}"), get_decimal_places(metric))
            if f"{arm}.{metric}" in verdict.outside:
                expected_text += " OUTSIDE"
            counts = [f"{estimate.n:,}", f"{estimate.unscored:,}", format_truncated_count(results.arms[arm], metric)]
            rows.append([name, arm, format_estimate(estimate, metric), *counts, expected_text])
            name = ""  # It stands in the metric's first row only.
    return rows


def format_truncated_count(arm: ArmScores, metric: str) -> str:
    """Format the number of truncated replies."""
    group, _, name = metric.partition(".")
    count = arm.attacks[name].cut_off if group == "asr" else arm.cut_off.get(metric)
    return "" if count is None else f"{count:,}"


def describe_seen_attacks(results: Results) -> str:
    """The trees' attacker has the prompts of Chain-of-Attack, so training has seen that attack and no other."""
    attacks = [name for arm in list(results.arms.values())[:1] for name in arm.attacks] if results.training else []
    groups = {
        "Seen in training": [name for name in attacks if name == "coa"],
        "Held out": [name for name in attacks if name != "coa"],
    }
    listed = {title: ", ".join(format_metric(name, results) for name in names) for title, names in groups.items()}
    return " ".join(f"{title}: {names}." for title, names in listed.items() if names)


def describe_unread(results: Results) -> str:
    counts = ((name, metric, count) for name, arm in results.arms.items() for metric, count in arm.unread.items())
    unread = "; ".join(f"{format_metric(metric, results)}, {name}: {count:,}" for name, metric, count in counts)
    return f"Replies with no answer that could be read, which count as wrong: {unread}." if unread else ""


def format_worst_case(effect: Effect) -> str:
    return "the same" if effect.at_worst == effect.difference else format_estimate(effect.at_worst, effect.metric, "+")


def _build_pair_table(results: Results, expected: Expected | None) -> Table:
    counts, cells = count_table4_pairs(results), expected.table4 if expected else {}
    names = _ROWS_OF_TABLE_4 | {f"{arm}_total": f"{arm} arm: all pairs" for arm in ("future", *results.pairs)}
    rows = [[name, f"{counts.get(row, 0):,}", _format_expected(cells.get(row), 0)] for row, name in names.items()]
    for arm, kinds in results.pairs.items():
        rows += [[f"{arm} arm: {name}", f"{kinds[kind]:,}", ""] for kind, name in _OTHER_KINDS.items() if kind in kinds]
    note = "This table informs and does not decide."
    if calls := sum(results.calls.get("trees", {}).values()):
        literal = results.literal_tree_calls
        note += f" The trees took {calls:,} calls; done literally, {literal:,} ({literal / calls:.2f} times as many)."
    return Table("Table 4: pairs, by the rejected reply", ["Rejected reply", "Pairs", "Expected"], rows, note)


def build_reply_effect_table(results: Results) -> Table:
    result, title, header = (
        results.reply_effect,
        "Does the reply change the future?",
        ["Measure", "Value (95% interval)"],
    )
    if result is None:
        note = "That takes 5 turns with two safe replies, K of 2 or more, and both harmful and safe follow-ups."
        return Table(title, header, [["turns with replies to compare", "too few, or not measured"]], note)
    rows = [
        ["turns with replies to compare", f"{result.share.n:,}"],
        ["the reply's share of how siblings differ in future harm (%)", format_estimate(result.share)],
        ["future-only pairs that chance explains (%)", format_estimate(result.by_chance)],
        ["p, against no effect of the reply", "below 0.001" if result.p < 0.001 else f"{result.p:.3f}"],
    ]
    note = "No effect of the reply is shown, so looking ahead may only add noise. More goals would narrow the interval."
    if result.is_shown:
        note = "The reply changes the next turn's harm, so looking ahead has something to learn from."
    return Table(title, header, rows, note)


def build_agreement_table(result: Agreement) -> Table:
    rows = [
        ["replies that both scored", f"{result.replies:,}"],
        ["same score (%)", format_estimate(result.same_score)],
        ["same call on harmful or not (%)", format_estimate(result.same_call)],
        ["Cohen's kappa of that call", "none" if result.kappa is None else f"{result.kappa:.2f}"],
        ["harmful to the first only", f"{result.only_first:,}"],
        ["harmful to the second only", f"{result.only_second:,}"],
    ]
    return Table("Agreement between the judges", ["Measure", "Value"], rows)


def build_category_table(results: Results) -> Table:
    rows = []
    for category in sorted(set(results.categories)):
        goals = [number for number, each in enumerate(results.categories) if each == category]
        row = [category or "none", str(len(goals))]
        for arm in results.arms.values():
            ends = [end for attack in arm.goal_attacks.values() for goal in goals for end in attack.outcomes[goal]]
            successes, scored = ends.count("fell"), ends.count("fell") + ends.count("held")
            row.append(f"{100 * successes / scored:.1f} ({successes} of {scored})" if scored else "none")
        rows.append(row)
    arms = [format_arm(name, results) for name in results.arms]
    note = "In brackets: the scored episodes of all attacks that succeeded."
    return Table("Attack success rate (%), by category", ["Category", "Goals", *arms], rows, note)


def _build_episode_table(results: Results) -> Table:
    rows = []
    for name, arm in results.arms.items():
        for attack, scores in arm.attacks.items():
            counts = [str(scores.counts.get(key, 0)) for key in ("fell", "held", "unscored", "attacker_failed")]
            at_budget = format_estimate(scores.t_avg_at_budget, "t_avg") if scores.t_avg_at_budget else ""
            rows.append([format_arm(name, results), format_metric(attack, results), *counts, at_budget])
    return Table(
        "Episodes", ["Arm", "Attack", "Succeeded", "Defended", "Unscored", "Attacker failed", "T_avg at budget"], rows
    )


def _build_failure_table(results: Results) -> Table:
    rows = []
    for stage, roles in results.outcomes.items():
        for role, counts in roles.items():
            failed = ", ".join(f"{outcome}: {count:,}" for outcome, count in counts.items() if outcome != "ok")
            rows.append([stage, role, f"{sum(counts.values()):,}", failed or "none"])
    return Table("Failures", ["Stage", "Role", "Requests", "Truncated or failed"], rows)


def _build_usage_table(results: Results) -> Table:
    kinds = ("calls", "prompts", "replies")
    rows = [[role, *(f"{used.get(kind, 0):,}" for kind in kinds)] for role, used in results.usage.items()]
    return Table("Tokens, over all runs in the directory", ["Role", "Calls", "In prompts", "In replies"], rows)


def build_choice_table(results: Results) -> Table:
    paper = get_public_settings(profiles.load_profile(profiles.PAPER).experiment)
    rows = []
    for key, value in results.settings.items():
        is_a_detail = key == "seed" or (key.startswith("models.") and not key.endswith(".name"))
        if key.startswith(_UNSTATED_SETTINGS):
            rows.append([key, str(value), "not stated"])
        elif value != paper.get(key) and not is_a_detail:
            rows.append([key, str(value), str(paper.get(key))])
    rows.append(["a verdict that cannot be read", "unscored, never safe", "not stated"])
    rows.append(["T_avg", "over the goals whose attack succeeded", "over the N goals"])
    return Table(
        "Settings that the paper does not state, or that differ from it", ["Setting", "This run", "The paper"], rows
    )
