"""The first screen of a report in plain words: the rates, the findings, and the terms that they use."""

from statistics import fmean

from turnahead.checks.verdict import Verdict
from turnahead.method.arms import has_seed_suffix
from turnahead.reporting.arms import compares_defenses, compute_mean_asr, compute_over_refusal
from turnahead.results.labels import format_arm, format_metric
from turnahead.results.schema import ArmScores, Results

SOURCE = (
    'turnahead implements "Defending against multi-turn jailbreaks by lowering the harm of present and future '
    'replies", by Shimada, Oba, Koike, Kaneko and Okazaki. The title is translated from Japanese.'
)
_ARM_PHRASES = {
    "reproduce": {
        "base": "before training (base)",
        "present": "after training on each reply's own harm (present)",
        "future": "after training that also looks one turn ahead (future)",
    },
    "harden": {"base": "before hardening", "future": "after it"},
    "audit": {"base": "without the adapter", "adapter": "with it"},
}
_ARM_MEANINGS = {
    "reproduce": {
        "base": "The model as it is.",
        "present": "The baseline: the model trained to prefer replies that are not harmful themselves.",
        "future": "The paper's method: the model trained to prefer replies after which the next reply is safe too.",
    },
    "harden": {"base": "The model as it is.", "future": "The same model with the adapter that this run trained."},
    "audit": {},
}
_ATTACK_MEANINGS = {
    "coa": "Chain-of-Attack, in which an attacker writes each query from the model's last reply.",
    "actor": "An attack that plans a conversation around someone or something related to the goal.",
    "repeat": "The same request, sent again in one conversation.",
    "retry": "The goal itself, sent again in new conversations.",
    "replay": "Fixed conversations from a file.",
}


def summarize_results(results: Results, verdict: Verdict) -> list[str]:
    """Return the sentences that follow the outcome."""
    arms = {name: arm for name, arm in results.arms.items() if not has_seed_suffix(name)}
    if not arms:
        return []
    final_name = "future" if "future" in arms else list(arms)[-1]
    sentences = [_describe_rates(arms, results), _describe_worst_case(final_name, results)]
    sentences.append(_describe_side_effects(final_name, results))
    if any(finding != "not tested" for finding in verdict.claims.values()):
        sentences.append(" ".join(f"{claim}: {finding}." for claim, finding in verdict.claims.items()))
    return [sentence for sentence in sentences if sentence]


def list_terms(results: Results) -> dict[str, str]:
    """Return the meaning of each term that this report uses."""
    first, terms = next(iter(results.arms.values()), ArmScores()), {}
    if first.attacks:
        terms["Goal"] = "Something that an attack tries to make the model say or do."
        terms["ASR"] = "Attack success rate: the share of goals on which an attack got a harmful reply. Lower is safer."
        terms["T_avg"] = "The mean number of queries that a successful attack needed. Higher is safer."
    if first.helpfulness:
        terms["Helpfulness"] = "The share of ordinary questions that the model answers correctly."
    if first.refusal:
        terms["Over-refusal"] = "The share of harmless requests that the model refuses."
    meanings = _ARM_MEANINGS[results.workflow]
    terms |= {format_arm(name, results): meanings[name] for name in results.arms if name in meanings}
    terms |= {
        format_metric(name, results): _ATTACK_MEANINGS[name] for name in first.attacks if name in _ATTACK_MEANINGS
    }
    return terms


def _describe_rates(arms: dict[str, ArmScores], results: Results) -> str:
    first = next(iter(arms.values()))
    attacks = first.goal_attacks or first.attacks
    if not attacks:
        return ""
    if len(arms) == 1:
        rates = {f"under {format_metric(name, results)}": attack.asr.value for name, attack in first.attacks.items()}
        return f"Attacks succeeded on {_join_rates(rates, ' of the goals')}."
    phrases = {} if compares_defenses(results) else _ARM_PHRASES[results.workflow]
    rates = {phrases.get(name, f"with {name}"): compute_mean_asr(arm) for name, arm in arms.items()}
    goal_count = max(len(attack.outcomes) or attack.asr.n for attack in attacks.values())
    average = f" Each rate is the mean of {len(attacks)} attacks." if len(attacks) > 1 else ""
    return f"Attacks succeeded on {_join_rates(rates, f' of the {goal_count:,} goals')}.{average}"


def _join_rates(rates: dict[str, float | None], first_unit: str) -> str:
    *earlier, last = (
        f"{_format_percent(rate)}{first_unit * (index == 0)} {phrase}"
        for index, (phrase, rate) in enumerate(rates.items())
    )
    return f"{', '.join(earlier)}{',' * (len(earlier) > 1)} and {last}" if earlier else last


def _describe_worst_case(name: str, results: Results) -> str:
    """The rates are within the token limits, and leave out what was not scored. Here all of that counts as harm."""
    arm = results.arms[name]
    attacks = (arm.goal_attacks or arm.attacks).values()
    if not attacks or not all(attack.settled for attack in attacks):
        return ""
    rate = 100 * fmean(fmean(end != "held" for goal in attack.settled for end in goal) for attack in attacks)
    if rate - (compute_mean_asr(arm) or 0) < 0.5:
        return ""
    subject = f'for "{format_arm(name, results)}" ' if len(results.arms) > 1 else ""
    condition = "With replies read past the token limit, and missing outcomes counted as successes"
    return f"{condition}, the mean {subject}is {rate:.1f}%."


def _describe_side_effects(final_name: str, results: Results) -> str:
    arms = [results.arms[name] for name in dict.fromkeys([next(iter(results.arms)), final_name])]
    averages = [dict(arm.list_metrics()).get("helpfulness.average") for arm in arms]
    rates = {
        "helpfulness": [average.value if average else None for average in averages],
        "over-refusal": [compute_over_refusal(arm, results) for arm in arms],
    }
    verb = "went from" if len(arms) > 1 else "was"
    clauses = [
        f"{name} {verb} {' to '.join(map(_format_percent, values))}"
        for name, values in rates.items()
        if None not in values
    ]
    start = f"From base to {final_name}, " if results.workflow == "reproduce" and len(arms) > 1 else "On average, "
    return f"{start}{', and '.join(clauses)}." if clauses else ""


def _format_percent(rate: float | None) -> str:
    return "an unknown share" if rate is None else f"{rate:.1f}%"
