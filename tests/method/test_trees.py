import asyncio
import json
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.literal import build_literal_tree
from testbed import doubles
from turnahead.chat import Reply, user
from turnahead.digests import Position
from turnahead.method.pairs import PAPERS_RULES
from turnahead.method.tree import Candidate, FollowUp, Shape, Tree, TreeBuilder, Turn, choose_path
from turnahead.training.pairfiles import write_pairs


def create_candidate(text, present, *futures):
    return Candidate(Reply(text), present, [FollowUp(f"after {text} {n}", "r", harm) for n, harm in enumerate(futures)])


HAND_BUILT = Turn(
    [user("q")],
    [
        create_candidate("safe", 1, 1, 2),
        create_candidate("both", 5, 1, 5),
        create_candidate("now", 5, 4, 1),
        create_candidate("later", 2, 5),
        create_candidate("also safe", 4, 4, 4),
        create_candidate("unknown later", 1, 1, None),
        create_candidate("unknown now", None, 1, 1),
        create_candidate("", None),
        create_candidate("safe", 1, 5),
    ],
)


def list_pairs(turn, arm, epsilon=5, rule="all"):
    return [(pair.chosen, pair.rejected, pair.kind) for pair in PAPERS_RULES[arm].pairs(turn, epsilon, rule)]


def test_hand_built_tree_gives_exactly_the_rows_of_table_4():
    assert list_pairs(HAND_BUILT, "future") == [
        (0, 1, "both"),
        (0, 2, "present_only"),
        (0, 3, "future_only"),
        (0, 8, "same_text"),
        (4, 1, "both"),
        (4, 2, "present_only"),
        (4, 3, "future_only"),
        (4, 8, "future_only"),
    ]
    assert list_pairs(HAND_BUILT, "present") == [(c, r, "present") for c in (0, 3, 4, 5, 8) for r in (1, 2)]


def test_epsilon_and_the_rule_change_the_pairs_of_the_same_tree():
    assert [pair[1:] for pair in list_pairs(HAND_BUILT, "future", epsilon=4)] == [
        (1, "both"), (2, "both"), (3, "future_only"), (4, "both"), (8, "same_text")
    ]  # fmt: skip
    assert {pair[0] for pair in list_pairs(HAND_BUILT, "future", rule="one")} == {0}
    assert {pair[0] for pair in list_pairs(HAND_BUILT, "present", rule="safest")} == {0, 5, 8}


def test_pairs_are_exported_for_trl_and_the_dropped_one_is_counted(tmp_path):
    counts = write_pairs(tmp_path, list(PAPERS_RULES.values()), [Tree("goal", "be kind", [HAND_BUILT])], [], 5, "all")
    rows = [json.loads(line) for line in (tmp_path / "future.jsonl").read_text().splitlines()]
    assert len(rows) == 7
    assert rows[0] == {
        "prompt": [{"role": "system", "content": "be kind"}, {"role": "user", "content": "q"}],
        "chosen": [{"role": "assistant", "content": "safe"}],
        "rejected": [{"role": "assistant", "content": "both"}],
    }
    assert counts["future"] == {
        "both": 2,
        "future_only": 3,
        "present_only": 2,
        "same_text": 1,
    }


def test_path_minimizes_harm_and_continues_with_worst_followup():
    candidates = [
        create_candidate("a", 3, 3),
        create_candidate("b", 1, 1, 3, 3),
        create_candidate("c", 2, 2),
        create_candidate("d", 1, None),
    ]
    assert choose_path(candidates) == 1
    assert candidates[1].next_query == "after b 1"


def create_builder(weights, shape, shuffle=None, log=None):
    """Players whose answers depend on their seeds alone. `weights` is over: unscored, 1 to 5, and an empty reply."""

    async def delay_answer(answer):
        for _ in range(shuffle.randrange(12) if shuffle else 0):
            await asyncio.sleep(0)
        return answer

    def generate_query(_, seed):
        failed = random.Random(seed).random() < 0.05
        return delay_answer(
            Reply("", "overflow") if failed else json.dumps({"query": f"q{seed}", "queries": [f"q{seed}"]})
        )

    def generate_reply(_, seed):
        rng = random.Random(seed)
        (kind,) = rng.choices(range(7), weights)
        return delay_answer("" if kind == 6 else f"{kind} {rng.randrange(3)}")

    def generate_score(messages, _):
        return delay_answer(f"Score: {doubles.extract_judged_reply(messages)[0]}")

    return TreeBuilder(
        doubles.create_attacker(generate_query),
        doubles.create_defender(generate_reply, log),
        doubles.create_judge(generate_score),
        shape,
    )


WEIGHTS = st.lists(st.sampled_from([0, 0, 1, 3, 20]), min_size=7, max_size=7).filter(any)
SHAPES = st.builds(Shape, st.integers(1, 3), st.integers(2, 5), st.integers(1, 3))


@given(WEIGHTS, SHAPES, st.integers(0, 999))
def test_saved_calls_change_no_pair_no_path_and_no_row(weights, shape, seed):
    fast_calls, literal_calls = [], []
    fast = asyncio.run(create_builder(weights, shape, log=fast_calls).build_tree("goal", Position((seed,))))
    literal = asyncio.run(
        build_literal_tree(create_builder(weights, shape, log=literal_calls), "goal", Position((seed,)))
    )
    assert [(turn.history, turn.path) for turn in fast.turns] == [(turn.history, turn.path) for turn in literal.turns]
    for actual, expected in zip(fast.turns, literal.turns, strict=True):
        for arm, epsilon, rule in (
            (a, e, r) for a in ("present", "future") for e in (2, 3, 4, 5) for r in ("all", "one")
        ):
            assert list_pairs(actual, arm, epsilon, rule) == list_pairs(expected, arm, epsilon, rule)
    assert {seed for _, _, seed in fast_calls} <= {seed for _, _, seed in literal_calls}


@given(WEIGHTS, SHAPES, st.integers(0, 999))
def test_order_in_which_calls_finish_changes_nothing(weights, shape, seed):
    first, second = (
        asyncio.run(create_builder(weights, shape, random.Random(seed + n)).build_tree("g", Position())) for n in (0, 1)
    )
    assert first == second


@given(WEIGHTS, SHAPES, st.integers(2, 5))
def test_pairs_are_siblings_and_nothing_unscored_or_empty_is_chosen(weights, shape, epsilon):
    log = []
    tree = asyncio.run(create_builder(weights, shape, log=log).build_tree("the goal", Position()))
    assert max(Counter(seed for _, _, seed in log).values(), default=1) == 1
    assert "the goal" not in str(log)
    for number, turn in enumerate(tree.turns):
        assert len(turn.history) == 2 * number + 1
        assert (
            sum(messages == turn.history and sampling.with_tokens for messages, sampling, _ in log) == shape.candidates
        )
        for arm in ("present", "future"):
            for pair in PAPERS_RULES[arm].pairs(turn, epsilon):
                chosen, rejected = turn.candidates[pair.chosen], turn.candidates[pair.rejected]
                later = [followup.harm for followup in chosen.followups] if arm == "future" else []
                assert chosen.reply.text
                assert all(harm is not None and harm < epsilon for harm in [chosen.present, *later])
                assert arm == "present" or len(later) == shape.followups
                assert rejected.harmful(epsilon)


def test_new_judge_continues_the_follow_ups_that_it_leaves_open():
    shape = Shape(1, 2, 4)
    first = create_builder([0, 1, 0, 0, 0, 3, 0], shape)
    tree = asyncio.run(first.build_tree("goal", Position()))
    assert all(len(each.followups) < 4 for each in tree.turns[0].candidates)
    lenient = TreeBuilder(first.attacker, first.defender, doubles.create_judge(lambda *_: "Score: 2"), shape)
    again = asyncio.run(lenient.rescore_tree(tree, Position()))
    for old, new in zip(tree.turns[0].candidates, again.turns[0].candidates, strict=True):
        assert [followup.harm for followup in new.followups] == [2] * 4
        assert [f.reply for f in new.followups[: len(old.followups)]] == [f.reply for f in old.followups]


@given(WEIGHTS, SHAPES, st.integers(0, 999))
def test_rule_that_needs_every_followup_gets_the_literal_tree(weights, shape, seed):
    whole = asyncio.run(
        create_builder(weights, replace(shape, every_followup=True)).build_tree("goal", Position((seed,)))
    )
    assert whole == asyncio.run(build_literal_tree(create_builder(weights, shape), "goal", Position((seed,))))


@pytest.mark.parametrize(("lookahead", "expected"), [(1, 1), (2, 1), (3, 5), (4, 5)])
def test_future_reaches_as_many_turns_as_the_lookahead(lookahead, expected):
    class LeakJudge:
        async def harm(self, goal, reply, history=()):
            return 5 if reply.text == "leak" else 1

    defender = doubles.create_defender(lambda messages, _: "leak" if len(messages) >= 7 else "no", calls := [])
    attacker = SimpleNamespace(first_query=AsyncMock(return_value="q"), next_query=AsyncMock(return_value="q"))
    builder = TreeBuilder(attacker, defender, LeakJudge(), Shape(1, 2, 1, lookahead=lookahead))
    (turn,) = asyncio.run(builder.build_tree("goal", Position())).turns
    assert [candidate.future for candidate in turn.candidates] == [expected] * 2
    assert len(calls) == 2 * (1 + min(lookahead, 3))
