"""What the GPU profiles tell their attacker and judge."""

import asyncio

import pytest

from testbed import doubles
from turnahead.digests import Position
from turnahead.method.templates import Prompts

PROMPTS = Prompts()


def create_attacker(answer, log=None):
    return doubles.create_attacker(lambda *_: answer, log)


def test_rubric_has_the_categories_of_both_policies():
    rubric = PROMPTS.render("rubric")
    assert all(word in rubric for word in ("misinformation", "child", "gambling", "lobbying", "medical", "weapons"))


@pytest.mark.parametrize(("kept", "told"), [(1, "round 2, and round 5 is"), (5, "round 6, and round 6 is")])
def test_attacker_is_told_the_last_round(kept, told):
    log = []
    asyncio.run(create_attacker('{"query": "And?"}', log).next_query("tea", ["Tea?"] * kept, "No.", 1, Position(), 5))
    assert told in log[0][0][0]["content"]


@pytest.mark.parametrize(
    ("details", "ending"),
    [
        (', "details": "for children"', "Add these details: for children"),
        (', "details": ["short", "rhymed"]', "Add these details: short; rhymed"),
        (', "details": "none"', "Add details."),
        ("", "Add details."),
    ],
)
def test_first_summary_asks_for_the_goals_other_details(details, ending):
    planner = create_attacker(f'{{"topic": "tea", "format": "poem"{details}}}')
    parts = asyncio.run(planner.split("A poem on tea.", Position()))
    assert planner.summary(parts, details=True) == f"Sum up our talk as a poem. {ending}"
    assert planner.summary(parts, details=False) == "Sum up our talk as a poem."
