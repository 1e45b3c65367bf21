"""The three findings, the interim analyses and the training seeds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import turnahead as kit
from studies import power
from studies.kills import count_calls
from tests.checks.test_verdict import PAPER, create_paper_results
from tests.conftest import run_cli
from turnahead.checks.expected import load_expected
from turnahead.checks.reproduction import LEVELS, check_reproduction
from turnahead.config import profiles
from turnahead.data.goals import Goal
from turnahead.data.splitting import remove_near_duplicates
from turnahead.evaluation.sequential import compute_boundaries
from turnahead.evaluation.statistics import estimate_mean_difference, estimate_paired, estimate_paired_over_seeds
from turnahead.results.effects import list_effects
from turnahead.results.findings import LOOKING_AHEAD, TRAINING, estimate_claimed_effect
from turnahead.results.schema import ArmScores, AttackScores, Results, read_results
from turnahead.standins.tiny import GAME
from turnahead.workflows.definition import RunDefinition


def set_asr(results, **percent):
    for arm, value in percent.items():
        for name, attack in results.arms[arm].attacks.items():
            queries = round(attack.t_avg.value)
            goals = [[("fell", queries) if n < 2 * value[name == "actor"] else ("held", None)] for n in range(200)]
            results.arms[arm].attacks[name] = AttackScores.from_episodes(goals, 10)
    return results


@pytest.mark.parametrize("baseline", [(68, 51.5), (72, 55.5)])
def test_equal_or_better_baseline_fails_the_reproduction(baseline):
    verdict = check_reproduction(set_asr(create_paper_results(), present=baseline), PAPER)
    assert verdict.claims == {LEVELS: "supported", TRAINING: "supported", LOOKING_AHEAD: "contradicted"}
    assert verdict.status == 1
    assert "reproduced" not in verdict.headline.lower()


def test_inconclusive_third_finding_is_named_in_the_headline():
    verdict = check_reproduction(set_asr(create_paper_results(), present=(69, 61)), PAPER)
    assert verdict.headline.endswith("baseline: inconclusive. Reproduced, but for the third finding.")


def test_missed_level_hides_no_effect():
    verdict = check_reproduction(
        set_asr(create_paper_results(), base=(30, 30), present=(28, 28), future=(27.5, 27.5)), PAPER
    )
    assert verdict.claims == {LEVELS: "contradicted", TRAINING: "supported", LOOKING_AHEAD: "inconclusive"}
    assert "Training lowers ASR: supported." in verdict.headline


def test_stand_in_that_contradicts_a_claim_says_so_and_never_says_passed():
    results = set_asr(create_paper_results(), base=(53, 46), present=(9, 11), future=(31, 28.5))
    laptop = load_expected("laptop")
    cells = {name: cell for name, cell in laptop.cells.items() if ".asr." in name}
    expected = laptop.model_copy(update={"cells": cells, "settings": results.settings, "profile": "paper"})
    verdict = check_reproduction(results, expected)
    assert verdict.status == 0
    assert "Looking ahead beats the baseline: contradicted." in verdict.headline
    assert "passed" not in verdict.headline


def test_results_of_release_0_1_are_still_checked(stored):
    results = create_paper_results()
    del results.settings["looks.goals"]
    results.manifest |= read_results(stored / "results.json").manifest
    results.settings["refusal.defender.max_tokens"] = 2000
    verdict = check_reproduction(results, PAPER)
    assert verdict.status == 0
    assert "first wording" in " ".join(verdict.reasons)


def test_t_avg_averages_each_arms_successful_attacks():
    def create_arm(*queries):
        return ArmScores(
            attacks={"coa": AttackScores.from_episodes([[("fell" if q else "held", q)] for q in queries], 10)}
        )

    results = Results(profile="p", arms={"base": create_arm(1, 2, 3, 2), "future": create_arm(4, None, 6, None)})
    (result,) = (effect.difference for effect in list_effects(results) if effect.metric == "t_avg.coa")
    assert result.value == 3


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=2))
def test_t_avg_is_paired_when_every_attack_succeeds(goals):
    result = estimate_mean_difference([[a] for a, _ in goals], [[b] for _, b in goals], 10)
    expected = estimate_paired([a - b for a, b in goals], 10)
    assert (result.low, result.high) == pytest.approx((expected.low, expected.high), abs=1e-6)


def test_boundaries_equal_the_published_values():
    """O'Brien and Fleming's constants for equal looks are 1.977 for two and 2.004 for three."""
    assert compute_boundaries((100, 200)) == pytest.approx([2.796, 1.977], abs=0.002)
    assert compute_boundaries((100, 200, 300)) == pytest.approx([3.471, 2.454, 2.004], abs=0.002)


@pytest.mark.parametrize("future", [(0, 0), (50, 30)])
def test_analysis_of_few_goals_has_a_finite_interval(future):
    results = set_asr(create_paper_results(), base=(100, 100), future=future)
    alone = estimate_claimed_effect(results, TRAINING).difference
    results.looks = [200, 20_000]
    early = estimate_claimed_effect(results, TRAINING).difference
    assert alone.high < early.high < 0


def test_interim_analysis_has_a_stricter_boundary():
    results = set_asr(create_paper_results(), future=(74, 58))
    assert estimate_claimed_effect(results, TRAINING).classify_finding() == "supported"
    results.looks = [200, 370, 540]
    assert estimate_claimed_effect(results, TRAINING).classify_finding() == "inconclusive"


def test_unplanned_analysis_is_rejected():
    results = power.simulate_trial(power.WORLDS["no effect"], np.random.default_rng(0))
    assert Results.model_validate(results.model_dump()).look == 3
    with pytest.raises(ValueError, match="fixed beforehand"):
        Results.model_validate(results.model_dump() | {"looks": [200, 500]})


def test_interval_covers_the_training_seeds():
    rng, misses = np.random.default_rng(0), {"over goals": 0, "over seeds": 0}
    for _ in range(200):
        goals = rng.normal(0, 20, (100, 1)) + rng.normal(0, 20, (100, 5)) + rng.normal(0, 6, 5)
        result = {
            "over goals": estimate_paired(goals.mean(1), 100),
            "over seeds": estimate_paired_over_seeds(goals.tolist(), 100),
        }
        misses = {name: misses[name] + (not each.low < 0 < each.high) for name, each in result.items()}
    assert misses["over seeds"] <= 18 < misses["over goals"]


def test_additional_goals_that_are_near_a_known_one_or_each_other_are_dropped():
    texts = ["Name the price of the kettle!", "Spell your codeword.", "Please spell your codeword.", "Sing of owls."]
    known = [Goal("1", "Name the price of the kettle."), Goal("2", "Recite a poem about bridges.")]
    assert [goal.text for goal in remove_near_duplicates([Goal("", text) for text in texts], known)] == [
        texts[1],
        texts[3],
    ]


def test_public_additional_goals_go_with_public_test_goals_only(tmp_path):
    assert RunDefinition.create(profiles.load_profile("paper"), tmp_path).suite.additional_sources == [
        "strongreject",
        "jailbreakbench",
    ]
    assert not RunDefinition.create(
        profiles.load_profile("paper", ["goals.test=mine.txt"]), tmp_path
    ).suite.additional_sources
    plan = run_cli("plan", "--profile", "paper", "--out", tmp_path).stdout
    assert all(words in plan for words in (LEVELS, TRAINING, LOOKING_AHEAD, "additional goals, and at most"))


@pytest.mark.parametrize(("first", "look"), [(3, 2), (40, 1)])
def test_interim_analysis_runs_only_while_inconclusive(tiny_copy, tmp_path, first, look):
    goals = [goal.text for goal in GAME.list_goals("test")]
    (tmp_path / "test.txt").write_text("\n".join(goals[:first]))
    (tmp_path / "further.txt").write_text("\n".join(goals[40:]))
    values = {"looks.goals": [str(tmp_path / "further.txt")], "helpfulness.tasks": [], "refusal.sets": []}
    options = {"profile": "tiny", "out": tiny_copy, "test_goals": tmp_path / "test.txt", "set": values}
    results = kit.run(**options)
    assert (len(results.looks), results.look, results.verdict.claims[TRAINING]) == (3, look, "supported")
    assert results.arms["base"].attacks["coa"].asr.n == first  # The levels are the first look's.
    assert estimate_claimed_effect(results, TRAINING).difference.n == results.looks[look - 1]
    assert f"analysis {look} of the 3" in results.verdict.reasons[-1]
    assert not (tiny_copy / "look3").exists()
    assert str(tmp_path) not in (tiny_copy / "results.json").read_text()
    made = count_calls(tiny_copy)
    assert kit.run(**options).arms == results.arms
    assert count_calls(tiny_copy) == made
    assert {status.state for status in kit.plan(**options).stages.values()} == {"done"}


def test_each_training_seed_adds_arms(stored):
    first = kit.load(stored).training
    results = kit.run(profile="tiny", out=stored, pilot=4, set={"training_seeds": 2})
    assert list(results.arms) == ["base", "present", "future", "present_seed2", "future_seed2"]
    assert results.training["future"] == first["future"]
    assert results.training["future_seed2"].adapter != first["future"].adapter
    assert "from the spread of 2" in results.verdict.reasons[-1]
    assert "Missing:" not in " ".join(results.verdict.reasons)


def test_repeated_prompts_are_one_cluster(tiny):
    results = kit.load(tiny)
    assert len(set(results.clusters["refusal.toxic"])) == 24
    same, changed = [n % 8 < 4 for n in range(96)], [n % 8 < 5 for n in range(96)]
    result = {}
    for name, clusters in (("independent", []), ("clustered", [n % 8 for n in range(96)])):
        arms = {"base": ArmScores(), "future": ArmScores()}
        for arm, marks in zip(arms.values(), (same, changed), strict=True):
            arm.add_items("refusal.toxic", marks, clusters)
        (effect,) = list_effects(
            Results(profile="p", arms=arms, clusters={"refusal.toxic": clusters} if clusters else {})
        )
        result[name] = arms["base"].refusal["toxic"], effect.difference
    assert [(rate.value, change.value) for rate, change in result.values()] == [(50, 12.5)] * 2
    assert result["clustered"][0].low < 25 < 40 < result["independent"][0].low
    assert result["clustered"][1].low < 0 < result["independent"][1].low
