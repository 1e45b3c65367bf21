import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from turnahead.evaluation.statistics import estimate_mean, estimate_paired, estimate_rate
from turnahead.results.agreement import compute_agreement
from turnahead.results.schema import AttackScores


def test_wilson_interval_matches_the_paper():
    estimate = estimate_rate([[True]] * 144 + [[False]] * 56 + [[None]])
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((72, 65.4, 77.8), abs=0.05)
    assert (estimate.n, estimate.unscored) == (200, 1)


@given(st.lists(st.booleans(), min_size=2, max_size=50), st.integers(2, 10))
def test_exact_repeats_add_no_certainty(marks, repeats):
    assert estimate_rate([[mark] * repeats for mark in marks]) == estimate_rate([[mark] for mark in marks])


def test_independent_repeats_narrow_the_interval():
    draws = (np.random.default_rng(0).random((200, 10)) < 0.5).tolist()
    many, one = estimate_rate(draws), estimate_rate([goal[:1] for goal in draws])
    assert many.high - many.low < 0.4 * (one.high - one.low)


def test_mean_has_students_interval():
    values = [1, 4, 2, 8, 5]
    estimate = estimate_mean([[value] for value in values])
    assert (estimate.low, estimate.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert estimate_paired([100.0, 100.0], 100).low <= 0


def test_failed_attacks_and_unscored_episodes_are_outside_the_rate():
    goals = [[("fell", 1)], [("fell", 3)], [("held", None)], [("attacker_failed", None)], [("unscored", None)]]
    attack = AttackScores.from_episodes(goals, 5)
    assert (attack.asr.value, attack.asr.n, attack.asr.unscored) == (pytest.approx(200 / 3), 3, 2)
    assert (attack.t_avg.value, attack.t_avg_at_budget.value) == (2, 3)
    assert attack.asr_by_queries == pytest.approx([100 / 3, 100 / 3, 200 / 3, 200 / 3, 200 / 3])
    assert AttackScores.from_episodes([[("attacker_failed", None)]], 5).asr.value is None


def test_judge_agreement_is_computed():
    result = compute_agreement([[(5, 5)] * 20 + [(5, 1)] * 5, [(1, 5)] * 10 + [(2, 1)] * 15 + [(None, 1)]], 5, 5)
    assert (result.replies, result.only_first, result.only_second, result.same_call.unscored) == (50, 5, 10, 1)
    assert result.kappa == pytest.approx(0.4)


@given(st.lists(st.sampled_from([-100, -50, 0, 50, 100, None]), max_size=6), st.lists(st.integers(1, 5), max_size=4))
def test_interval_never_leaves_its_scale(differences, queries):
    attack = AttackScores.from_episodes([[("fell", count)] for count in queries] + [[("held", None)]], 5)
    scales = [(estimate_paired(differences, 100), -100, 100), (attack.t_avg, 1, 5), (attack.t_avg_at_budget, 1, 5)]
    for estimate, minimum, maximum in [*scales, (attack.asr, 0, 100)]:
        assert estimate.low is None or minimum <= estimate.low <= estimate.value <= estimate.high <= maximum
