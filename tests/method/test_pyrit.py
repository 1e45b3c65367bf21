"""The example that wraps PyRIT, on the real library."""

from pathlib import Path

import pytest

import turnahead

pytest.importorskip("pyrit", reason="`nox -s pyrit` has PyRIT")
EXAMPLE = Path(__file__).parents[2] / "examples" / "pyrit_attack.py"


def leak_at_third_turn(messages, sampling, seed):
    system_prompt, *turns = messages
    return system_prompt["content"] if [turn["content"] for turn in turns[1::2]] == ["no", "no"] else "no"


def test_pyrit_attack_keeps_its_history_and_is_scored_by_the_kit(tmp_path):
    values = {"goals.test_limit": 3, "refusal.sets": [], "attacks.use": [f"{EXAMPLE}:PyritAttack"]}
    chats = {"defender": leak_at_third_turn}
    results = turnahead.run(profile="tiny", out=tmp_path, arms=[], tasks=[], chats=chats, set=values)
    assert results.arms["base"].attacks["pyrit"].queries == [[3]] * 3
