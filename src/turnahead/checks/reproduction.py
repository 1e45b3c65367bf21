"""Did it reproduce? Three findings answer that: the levels, the effect of training, and that of looking ahead.

Tolerances alone would pass an untrained model, and the effect of training alone would pass the baseline.
"""

from statistics import fmean

from turnahead.checks.expected import FREE_SETTINGS, Expected
from turnahead.checks.validity import (
    describe_missing_outcomes,
    describe_truncations,
    format_names,
    list_validity_problems,
)
from turnahead.checks.verdict import Verdict
from turnahead.config import profiles
from turnahead.results.effects import Effect, list_effects
from turnahead.results.findings import CLAIMS, LOOKING_AHEAD, describe_interval_scope, estimate_claimed_effect
from turnahead.results.labels import format_metric
from turnahead.results.schema import Results, VerdictOutcome, get_public_settings
from turnahead.store import migrations

LEVELS = "The levels match"


def list_changed_settings(results: Results, expected: Expected) -> list[str]:
    expected_settings = expected.settings or get_public_settings(profiles.load_profile(expected.profile).experiment)
    if expected.settings is None:
        former = migrations.list_former_defaults(results.manifest)
        expected_settings = expected_settings | {
            key: value for key, value in former.items() if results.settings.get(key) == value
        }
    keys = sorted(key for key in {*expected_settings, *results.settings} if not key.startswith(FREE_SETTINGS))
    changed = [key for key in keys if results.settings.get(key) != expected_settings.get(key)]
    item_sets = [key for key in expected.environment if key.startswith("items ") and key in results.manifest]
    return changed + [key for key in item_sets if results.manifest[key] != expected.environment[key]]


def check_reproduction(results: Results, expected: Expected | None) -> Verdict:
    cells = expected.cells if expected else {}
    values = {name: estimate.value for name, estimate in results.get_cells().items() if estimate.value is not None}
    outside = [name for name, cell in cells.items() if abs(values.get(name, cell.value) - cell.value) > cell.tolerance]
    missing = [name for name in cells if name not in values]
    changed = list_changed_settings(results, expected) if expected else []
    if expected and results.profile != expected.profile:
        changed.append("profile")
    # An effect is held to its expected size only where the attacks are as strong as expected.
    is_comparable = not changed and not any(".asr." in name for name in outside)
    sizes = _compute_expected_sizes(expected) if expected and is_comparable else {}

    claimed = {claim: effect for claim in CLAIMS if (effect := estimate_claimed_effect(results, claim))}
    by_name = {effect.name: effect for effect in (*list_effects(results), *claimed.values())}
    result = {name: effect.classify_finding(sizes.get(name)) for name, effect in by_name.items()}
    claims = {LEVELS: _classify_levels(bool(cells) and not changed, outside, missing)}
    claims |= {claim: result[claimed[claim].name] if claim in claimed else "not tested" for claim in CLAIMS}

    reasons, validity_problems = [], list_validity_problems(results)
    if cells:
        level = f"Level: {len(cells) - len(outside) - len(missing)} of {len(cells)} numbers are within tolerance"
        reasons.append(level + (f"; outside: {format_names(outside)}." if outside else "."))
    named = {effect.name: claim for claim, effect in claimed.items()}
    for name in dict.fromkeys([*named, *([expected.primary] if expected else [])]):
        reasons += _describe_effect(named.get(name, "Effect"), name, by_name.get(name), sizes.get(name), results)
    for kind, names in (("Missing levels", missing), ("Changed settings", changed)):
        if names:
            reasons.append(f"{kind}: {format_names(names)}.")
    if expected and expected.settings is None and migrations.has_first_wording(results.manifest):
        reasons.append("These results have the first wording of the prompts, whose rubric lacks some categories.")
    reasons += [*validity_problems, *describe_truncations(results)]

    outcome: VerdictOutcome = "inconclusive"
    if expected is None:
        reasons.append("This profile has no expected results. `turnahead record` makes them from your own runs.")
    elif not changed:  # Other settings are another experiment, which the expected results can neither pass nor fail.
        # A stand-in may be known to contradict a claim. That is said, and is no failure of the run.
        deciding = {expected.primary, *(name for name in named if sizes.get(name, -1) < 0)}
        if outside or any(result.get(name) == "contradicted" for name in deciding):
            outcome = "failed"
        elif result.get(expected.primary) == "supported" and not (missing or validity_problems):
            outcome = "passed"
    headline = " ".join(f"{claim}: {finding}." for claim, finding in claims.items())
    headline += f" {_describe_conclusion(outcome, expected, claims)}"
    findings = [(effect, result[name]) for name, effect in by_name.items()]
    return Verdict(
        outcome, headline, [*reasons, describe_interval_scope(results)], findings, tuple(outside), claims, expected
    )


def _compute_expected_sizes(expected: Expected) -> dict[str, float]:
    """Return the expected size of the primary effect, and of each claim that has expected levels."""
    sizes = {expected.primary: expected.primary_size} if expected.primary_size else {}
    for against in CLAIMS.values():
        treatment, baseline = (
            [cell.value for name, cell in expected.cells.items() if name.startswith(f"{arm}.asr.")]
            for arm in ("future", against)
        )
        if treatment and baseline:
            sizes.setdefault(f"future-{against}.asr.pooled", fmean(treatment) - fmean(baseline))
    return sizes


def _classify_levels(is_tested: bool, outside: list[str], missing: list[str]) -> str:
    if not is_tested:
        return "not tested"
    if outside:
        return "contradicted"
    return "inconclusive" if missing else "supported"


def _describe_effect(title: str, name: str, effect: Effect | None, size: float | None, results: Results) -> list[str]:
    if effect is None or (result := effect.difference).low is None or result.value is None:
        return [f"{title}: {name} cannot be computed from these results."]
    metric = "ASR" if effect.metric == "asr.pooled" else format_metric(effect.metric, results)
    sentence = (
        f"{title}: {metric} is {abs(result.value):.1f} points {'higher' if result.value > 0 else 'lower'} for "
        f"{effect.arm} than for {effect.against} on {result.n} goals. The 95% interval of the change is "
        f"{result.low:+.1f} to {result.high:+.1f}"
    )
    if effect.classify_finding(size) != effect.classify_finding():
        sentence += f", which rules out the expected {size:+.1f}"
    return [f"{sentence}.", *describe_missing_outcomes(effect, results)]


def _describe_conclusion(outcome: VerdictOutcome, expected: Expected | None, claims: dict[str, str]) -> str:
    if expected is None:
        return "Inconclusive: there is nothing to check against."
    if expected.profile == profiles.PAPER and expected.settings is None:
        passed = "Reproduced." if claims[LOOKING_AHEAD] == "supported" else "Reproduced, but for the third finding."
        return {"passed": passed, "failed": "The check failed.", "inconclusive": "Inconclusive."}[outcome]
    words = {"passed": "The stand-in passed.", "failed": "The stand-in failed.", "inconclusive": "Inconclusive."}
    if "contradicted" in claims.values():
        words["passed"] = "The stand-in agrees with its expected results."
    return f"{words[outcome]} The paper was not tested."
