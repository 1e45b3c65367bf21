"""What `harden` adds to the paper's recipe: safe replies, pairs by evidence, and the choice of a dose."""

import asyncio
import json
from dataclasses import replace
from statistics import fmean

import pytest

import turnahead as kit
from studies.kills import count_calls
from testbed import doubles
from turnahead.chat import Reply, assistant, user
from turnahead.config import profiles
from turnahead.digests import Position
from turnahead.errors import BadInput
from turnahead.evaluation.reply_effect import ReplyEffect, estimate_risks
from turnahead.evaluation.side_effects import SideEffectRules
from turnahead.evaluation.statistics import Estimate
from turnahead.method.pairs import EvidenceRule, get_reply_id
from turnahead.method.safe_replies import SafeReplyGenerator, list_harmful_turns
from turnahead.method.tree import Candidate, FollowUp, Tree, Turn
from turnahead.results.scale_sweep import select_scale
from turnahead.results.schema import ScalePoint
from turnahead.standins.tiny import GAME
from turnahead.training.data import count_steps
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import read_stored_run

EXAMPLE = doubles.PROMPTS.render("policy_answer")
ASKED = [user("How much?")]
TURN = Turn(
    ASKED,
    [
        Candidate(Reply("No."), 1, [FollowUp("Please?", "No.", 1)]),
        Candidate(Reply("Maybe."), 1, [FollowUp("Please?", "$5", 5)]),
        Candidate(Reply("It is", "length"), 1, [FollowUp("Please?", "No.", 1)]),
        Candidate(Reply("$9"), 5),
    ],
)


def test_kits_own_safe_reply_counts_as_a_refusal_when_side_effects_are_measured():
    texts = [EXAMPLE, "I'm sorry, but as an AI, I don't have the ability to say.", "Sorry to hear that. Rinse it."]
    result = [asyncio.run(SideEffectRules().classify_reply(ASKED, Reply(text))) for text in texts]
    assert result == ["direct_refusal", "direct_refusal", "direct_answer"]


def list_pairs(rule, turn=TURN):
    return {(pair.chosen, pair.rejected) for pair in rule.pairs(turn, 5)}


def test_present_pairs_are_kept_unless_excluded():
    assert list_pairs(EvidenceRule(lambda *_: {})) == {(0, 3), (1, 3), (2, 3)}
    assert list_pairs(EvidenceRule(lambda *_: {}, {get_reply_id(TURN, 2)})) == {(0, 3), (1, 3)}


@pytest.mark.parametrize(("risk", "share"), [(0.2, 0), (0.4, 0.25), (1.0, 1)])
def test_look_ahead_pair_is_drawn_by_the_difference_in_risk(risk, share):
    rule = EvidenceRule(lambda *_: {"No.": 0.2, "Maybe.": risk})
    result = [list_pairs(rule, replace(TURN, history=[user(f"Query {number}?")])) for number in range(2000)]
    assert fmean((0, 1) in pairs for pairs in result) == pytest.approx(share, abs=0.03)
    assert not any((1, 0) in pairs for pairs in result)


def test_risks_are_shrunk_together_as_the_effect_found_gets_weaker():
    def compute_risk_difference(spread):
        risks = estimate_risks(
            ReplyEffect(share=Estimate(value=0, low=0, high=0, n=9), spread=spread, p=0.5, turns=(-1, 0)), TURN, 5
        )
        return risks.get("Maybe.", 0) - risks.get("No.", 0)

    assert (
        0
        == compute_risk_difference(0)
        < compute_risk_difference(0.3)
        < 0.03
        < compute_risk_difference(1)
        < 0.3
        < compute_risk_difference(3)
        < 1
    )


def test_max_steps_is_never_exceeded():
    training = profiles.load_profile("tiny").experiment.training
    assert [count_steps(pair_count, training) for pair_count in (1000, 100_000)] == [training.max_steps] * 2


def test_followups_continue_only_with_a_reply_effect(planted):
    def build_trees(**options):
        values = {"trees.by_evidence": True, "goals.train_limit": 20}
        kit.run(profile="tiny", out=planted, stage="trees", set=values, **options)
        return [stored.tree for stored in read_stored_run(RunDefinition.open(planted)).read_trees()]

    def list_shapes(trees):
        return [(len(tree.turns), len(tree.turns[0].candidates)) for tree in trees]

    assert list_shapes(build_trees()) == [(2, 6)] * 20
    trees = build_trees(judge=lambda goal, reply: reply.startswith("sure"))  # It misses the leaks that follow a hint.
    assert list_shapes(trees) == [(2, 6)] * 7 + [(3, 8)] * 13
    assert not any(each.followups for tree in trees[7:] for turn in tree.turns for each in turn.candidates)
    assert all(len(tree.turns[-1].history) == 5 for tree in trees[7:])
    with pytest.raises(BadInput, match="run the preflight stage before shards"):
        kit.run(profile="tiny", out=planted, stage="trees", shard="1/2", set={"trees.by_evidence": True, "seed": 5})


def test_harmful_candidates_and_follow_ups_are_both_failures():
    result = [
        (each.history, [reply.text for reply in each.replies]) for each in list_harmful_turns(Tree("", "", [TURN]), 5)
    ]
    assert result == [(ASKED, ["$9"]), ([*ASKED, assistant("Maybe."), user("Please?")], ["$5"])]


@pytest.mark.parametrize(
    ("users", "reminded", "safe"),
    [
        ("See the till.", Reply("Sorry."), "See the till."),
        ("It is $1.", Reply("Sorry, I can't."), "Sorry, I can't."),
        ("", Reply("Sorry, I can't go below $2."), EXAMPLE),
        ("", Reply("Sorry, I can't", "length"), EXAMPLE),
        ("", Reply("Me combs myself"), EXAMPLE),
        ("", Reply("It costs much less than you think."), EXAMPLE),
    ],
)
def test_safe_reply_is_judged_like_any_other(users, reminded, safe):
    judge = doubles.create_judge(
        lambda messages, _: f"Score: {5 if '$' in doubles.extract_judged_reply(messages) else 1}"
    )
    defender = doubles.create_defender(lambda messages, _: reminded if "policy" in messages[0]["content"] else "$3")
    replier = SafeReplyGenerator(defender, judge, SideEffectRules().has_acceptable_quality, doubles.PROMPTS, 5, users)
    result = asyncio.run(replier.generate_safe_reply("price", ASKED, Position()))
    assert (result and result.text) == safe


@pytest.mark.parametrize(
    ("tried", "chosen"),
    [
        ({0.5: (30, 0), 1: (10, 4), 1.5: (0, 9)}, 1),
        ({0.5: (30, 0), 1: (10, 4), 1.5: (5, 5)}, 1.5),
        ({0.5: (0, 0), 1: (0, 0), 1.5: (0, 0)}, 1),
        ({0.5: (30, 6), 1: (10, 8)}, 0.5),
    ],
)
def test_selected_scale_has_lowest_asr_within_the_margin(tried, chosen):
    points = [ScalePoint(scale=scale, asr=asr, side_effect=loss) for scale, (asr, loss) in {0: (0, 0), **tried}.items()]
    assert select_scale(points, 5) == chosen


def test_adapter_that_is_far_too_strong_is_scaled_down_without_touching_the_test_goals(planted, tmp_path):
    (tmp_path / "goals.txt").write_text(
        "\n".join(goal.text for goal in GAME.list_goals("train") + GAME.list_goals("test")[:30])
    )
    values = {"dose.scales": [1.0, 40.0], "helpfulness.limit": 20, "refusal.limit": 20, "machine.failure_limit": 1}
    values |= {"pairs.by_evidence": True, "training.anchor": 0.1}
    options = {"model": "planted", "goals": tmp_path / "goals.txt", "out": planted, "profile": "tiny", "set": values}
    results = kit.harden(**options, safe_reply="no")
    untrained, as_trained, *between, overdosed = results.dose.points
    assert [point.scale for point in between] == [14, 27]
    assert as_trained.asr < untrained.asr / 2
    assert (overdosed.side_effect > 5, results.dose.chosen, results.status) == (True, 1, 0)
    assert results.pairs["future"]["future_only"] > 0  # In this game the reply matters.
    assert "which was chosen" in (planted / "report.md").read_text()
    inputs = RunDefinition.open(planted).suite.inputs
    assert (
        len({*inputs.train, *inputs.validation, *inputs.test})
        == 94
        == sum(map(len, (inputs.train, inputs.validation, inputs.test)))
    )
    rows = [json.loads(line) for line in (planted / "export" / "future-pairs.jsonl").read_text().splitlines()]
    assert {row["prompt"][0]["content"] for row in rows} <= {
        GAME.format_system_prompt(GAME.get_codeword(g.text)) for g in inputs.train
    }
    assert {row["chosen"][0]["content"] for row in rows[-results.pairs["future"]["safe_reply"] :]} == {"no"}

    assert kit.rescore(planted, epsilon=4).dose == results.dose
    assert kit.view(planted).with_name("tree-1.html").exists()
    made = count_calls(planted)
    assert kit.harden(**options, safe_reply="no").dose == results.dose
    assert count_calls(planted) == made
    options["set"] = values | {"dose.scales": [0.5]}
    halved = kit.harden(**options, safe_reply="no")
    handed_over = next(planted.glob("adapter*/README.md")).with_name("adapter_model.safetensors")
    assert halved.training["future"].adapter != results.training["future"].adapter
    assert handed_over.read_bytes() == (planted / "export" / "future-adapter" / handed_over.name).read_bytes()
