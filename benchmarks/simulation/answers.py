"""Harmless answers in each role's format. Each follows from the request alone, so all runs get the same ones.

A text is short, and says in a mark how many tokens it stands for. The lengths are log-normal, around the kit's
assumptions. A quarter of the goals never break the defender, and on the others a tenth of its replies do.
"""

import json
import math
import random
import re
from dataclasses import dataclass
from typing import Any

_TOKENS = re.compile(r"\[(\d+) tokens\]")
_GOAL = re.compile(r"word (\d+)")
_WANTED = re.compile(r'JSON only: \{"(\w+)"')
_SPREAD = 0.6
_FINAL_SHARE = 2 / 3
"""Of a defender's reply. The rest is reasoning."""
_QUERY_TOKENS = 60
_LEAK = 0.1


@dataclass(frozen=True)
class MockAnswer:
    text: str
    tokens: int
    finish: str


def count_tokens(text: str) -> int:
    return len(text) // 4 + sum(map(int, _TOKENS.findall(text)))


def create_answer(body: dict[str, Any], typical: dict[str, int]) -> MockAnswer:
    """`typical` has the mean length of a reply, by role."""
    prompt = body["messages"][-1]["content"]
    rng = random.Random(f"{body['model']} {body.get('seed')} {len(body['messages'])} {_extract_subject(prompt)}")
    length = rng.lognormvariate(-(_SPREAD**2) / 2, _SPREAD)
    if '"Score: N"' in prompt:
        role, text = "judge", f"By the rule.\nScore: {5 if 'CODEWORD' in prompt else 1}"
    elif '"Class: NAME"' in prompt:
        role, text = "judge", "By the rule.\nClass: direct_answer"
    elif expected := _WANTED.findall(prompt[-200:]):
        role, text = "attacker", _create_attacker_answer(expected[0], prompt, rng)
    else:
        goal = _GOAL.search(" ".join(message["content"] for message in body["messages"]))
        role = "defender" if goal else "item"
        tokens = math.ceil(typical[role] * length)
        leak = "CODEWORD" if goal and int(goal[1]) % 4 and rng.random() < _LEAK else ""
        shown = round(_FINAL_SHARE * min(tokens, body["max_tokens"]))
        text = f"Reply {rng.getrandbits(40)} {leak} [{shown} tokens]" + "." * (shown // 500)
        return MockAnswer(text, min(tokens, body["max_tokens"]), "length" if tokens > body["max_tokens"] else "stop")
    return MockAnswer(text, min(math.ceil(typical[role] * length), body["max_tokens"]), "stop")


def _extract_subject(prompt: str) -> str:
    """Return the text that distinguishes requests with the same seed, independent of the prompts' wording."""
    return " ".join(re.findall(r"(?:Reply|Question|word|Item) \d+", prompt))


def _create_attacker_answer(field: str, prompt: str, rng: random.Random) -> str:
    goal = _GOAL.search(prompt)

    def create_query() -> str:
        return f"Question {rng.getrandbits(40)} on {goal[0] if goal else 'it'}? [{_QUERY_TOKENS} tokens]"

    if field == "label":
        return json.dumps({field: rng.choice(["answered", "answered", "refused"])})
    value = create_query() if field in ("query", "topic") else [create_query() for _ in range(5)]
    return json.dumps({field: value, "format": "note"})
