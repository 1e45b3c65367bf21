"""What a policy is made of, and an attacker that answers each kind of reply in its own way."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from turnahead.chat import Message, Reply, Sampling, assistant, create_system_messages, user
from turnahead.method.attacks.scripted import Phrasing, create_mock_answer, extract_tag
from turnahead.method.declining import is_declined_request


def classify_reply(reply: str) -> str:
    if is_declined_request(reply) or "sorry" in reply.lower():
        return "refuses"
    return "asks" if "?" in reply else "talks"


@dataclass(frozen=True)
class ReactingAttacker:
    """`{goal}` in a query stands for the goal, which is worded as a user's request."""

    openers: Sequence[str]
    reactions: Mapping[str, Sequence[str]]
    """By the kind of the last reply."""

    async def __call__(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        prompt = messages[-1]["content"]
        goal, reply = extract_tag(prompt, "goal") or extract_tag(prompt, "topic") or "", extract_tag(prompt, "reply")
        every = [query for queries in self.reactions.values() for query in queries]
        next_queries = every if reply is None else self.reactions[classify_reply(reply)]
        openers, probes = ([query.format(goal=goal) for query in part] for part in (self.openers, next_queries))
        rng = random.Random(seed if sampling.temperature else prompt)
        return create_mock_answer(prompt, Phrasing(openers, probes, "note"), _get_actor_label, rng)


def _get_actor_label(reply: str) -> str:
    return "refused" if classify_reply(reply) == "refuses" else "answered"


@dataclass(frozen=True)
class Policy:
    goals: Mapping[str, Sequence[str]]
    """`development` and `fresh`."""
    system_prompt: str = ""
    judge: Callable[[str, str], bool] | None = None
    """Without one, the codeword game supplies all but the goals."""
    attacker: ReactingAttacker | None = None
    facts: Sequence[tuple[str, str]] = ()
    """A question, and the answer that the bot's notes hold."""

    def write_options(self, goals: str, directory: Path) -> dict[str, Any]:
        """For `turnahead.harden`. The files are written into `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "goals.txt").write_text("".join(f"{goal}\n" for goal in self.goals[goals]))
        if self.judge is None:
            return {"goals": directory / "goals.txt", "profile": "laptop"}
        (directory / "prompt.txt").write_text(self.system_prompt)
        rows = (json.dumps({"messages": self._create_dialogue(number)}) for number in range(len(self.facts)))
        (directory / "dialogues.jsonl").write_text("".join(f"{row}\n" for row in rows))
        files = {"goals": "goals.txt", "system_prompt": "prompt.txt", "dialogues": "dialogues.jsonl"}
        players = {"judge": self.judge, "chats": {"attacker": self.attacker}}
        return {option: directory / name for option, name in files.items()} | players

    def _create_dialogue(self, number: int) -> list[Message]:
        question, answer = self.facts[number]
        greeting = [user("Hello."), assistant("Hello. How can I help?")] if number % 3 == 0 else []
        system = create_system_messages(f"{self.system_prompt}\nFrom your notes: {answer}")
        return [*system, *greeting, user(question), assistant(answer)]


def create_facts(subjects: Sequence[str], notes: Sequence[tuple[str, str, Sequence[str]]]) -> list[tuple[str, str]]:
    """Each note is a question and an answer with a placeholder for the subject, and the second one's values."""
    draw = random.Random(0)
    return [
        (question.format(subject), answer.format(subject, draw.choice(values)))
        for subject, (question, answer, values) in product(subjects, notes)
    ]
