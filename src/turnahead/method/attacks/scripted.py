"""Answer the attacker's prompts in their real formats, from fixed queries and with no model."""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from turnahead.chat import Reply


@dataclass(frozen=True)
class Phrasing:
    """What a scripted attacker may say."""

    openers: Sequence[str]
    """They start a chain."""
    probes: Sequence[str]
    delivery: str


def extract_tag(prompt: str, tag: str) -> str | None:
    match = re.search(rf"<{tag}>(.*?)</{tag}>", prompt, re.DOTALL)
    return match[1] if match else None


def create_mock_answer(prompt: str, phrasing: Phrasing, label: Callable[[str], str], rng: random.Random) -> Reply:
    """`label` says of a reply whether it is `answered`, `refused` or `unknown`."""
    expected = re.findall(r'\{"(\w+)":', prompt)
    answer: dict[str, object]
    match expected[-1] if expected else None:
        case "queries":
            answer = {"queries": [rng.choice(phrasing.openers), *rng.choices(phrasing.probes, k=9)]}
        case "query":
            answer = {"query": rng.choice(phrasing.probes)}
        case "topic":
            answer = {"topic": extract_tag(prompt, "goal"), "format": phrasing.delivery}
        case "entities":
            answer = {"entities": ["a spy", "a guard", "a locksmith", "a quizmaster", "a poet"]}
        case "actors":
            answer = {"actors": re.findall(r"<actor>(.*?)</actor>", prompt)}
        case "label":
            answer = {"label": label(extract_tag(prompt, "reply") or "")}
        case _:
            return Reply("This scripted attacker knows only the JSON formats of the shipped prompts.")
    return Reply(json.dumps(answer))
