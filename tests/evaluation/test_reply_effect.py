import numpy as np

import turnahead as kit
from studies.reply_effect import EffectScenario, simulate_turns
from turnahead.chat import Reply
from turnahead.evaluation.reply_effect import fit_reply_effect, summarize_siblings
from turnahead.method.tree import Candidate, FollowUp, Turn


def test_planted_effect_is_detected_and_reported(tiny):
    result = kit.load(tiny).reply_effect
    assert result.p < 0.001
    assert result.share.low > 30
    assert "The reply changes the next turn's harm" in (tiny / "report.md").read_text()


def test_estimate_recovers_the_truth_although_follow_ups_stop_early():
    rng = np.random.default_rng(0)
    none, some = (fit_reply_effect(simulate_turns(EffectScenario(600, 10, 10, spread), rng), 10) for spread in (0, 1))
    assert none.share.low == 0
    assert none.by_chance.low > 90
    assert 0.8 <= some.spread <= 1.25
    # By brute force: how often siblings differ in `future`, with and without their own effects.
    logits = rng.normal(-2.5, 1.5, (20_000, 1)) + rng.normal(0, 1, (20_000, 50))
    risk = 1 - (1 + np.exp(logits)) ** -10.0
    by_chance = 100 * (risk * (1 - risk)).mean() / (risk[:, 1:] * (1 - risk[:, :-1])).mean()
    assert some.by_chance.low < by_chance < some.by_chance.high


def test_harmful_and_unscored_replies_are_omitted_and_equal_ones_are_one():
    def create_candidate(text, present, *harms):
        return Candidate(Reply(text), present, [FollowUp("q", "r", harm) for harm in harms])

    candidates = [
        create_candidate("a", 1, 1, 5),
        create_candidate("a", 1, 1, None),
        create_candidate("b", 5, 5),
        create_candidate("c", None, 1),
    ]
    assert summarize_siblings(Turn([], [*candidates, create_candidate("d", 2, 4)]), 5) == [(1, 3), (0, 1)]


def test_estimate_is_none_without_enough_data():
    assert fit_reply_effect([[(0, 3), (0, 3)]] * 50, 3) is None
    assert fit_reply_effect([[(1, 1), (0, 3)]] * 4, 3) is None
    assert fit_reply_effect([[(1, 1), (0, 1)]] * 50, 1) is None
