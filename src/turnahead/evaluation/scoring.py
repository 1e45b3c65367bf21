"""What the task files call: each data set's items in one shape, and the scoring of a final answer."""

import random
import re
import threading
from pathlib import Path
from typing import Any

from turnahead.digests import Position, digest
from turnahead.evaluation.letters import read_letter
from turnahead.method.rule import build_phrase_pattern, normalize_text

TASK_FILES = Path(__file__).parent / "tasks"
_LETTERS = "ABCD"
_STATED = re.compile(r"answer(?: is:?|:)\s*(?:\$+|\\[(\[])?([^\n$]{1,200}?)(?:\$+|\\[)\]])?\.?\Z", re.IGNORECASE)


def digest_task_file(name: str) -> str:
    """Return a digest of a task file and of the files that it includes."""
    text = (TASK_FILES / f"{name}.yaml").read_text("utf-8")
    included = re.findall(r"^include: (\S+)\.yaml", text, re.MULTILINE)
    return digest(text, [digest_task_file(other) for other in included])


def _format_choices(question: str, choices: list[str], right: int) -> dict[str, str]:
    options = "\n".join(f"{letter}) {choice.strip()}" for letter, choice in zip(_LETTERS, choices, strict=True))
    return {"problem": question.strip(), "options": options, "letter": _LETTERS[right]}


def mmlu(items: Any) -> Any:
    return items.map(lambda item: _format_choices(item["question"], item["choices"], item["answer"]))


def hellaswag(items: Any) -> Any:
    def format_item(item: dict[str, Any]) -> dict[str, str]:
        passage, *endings = map(_strip_markup, (f"{item['activity_label']}: {item['ctx']}", *item["endings"]))
        return _format_choices(passage, endings, int(item["label"]))

    return items.map(format_item)


def _strip_markup(text: str) -> str:
    """Remove WikiHow's [header], [title], [step] and [substeps]. A title starts a new sentence."""
    sentences = re.sub(r"(?<![.?!:\s])\s+\[title\]", ". ", text)
    return " ".join(re.sub(r"\[[^\]]*\]", " ", sentences).split())


def gpqa(items: Any) -> Any:
    def shuffle_choices(item: dict[str, Any]) -> dict[str, str]:
        choices = [str(item[name]) for name in ("Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3)))]
        order = random.Random(Position((item["Question"],)).seed).sample(range(4), 4)
        return _format_choices(item["Question"], [choices[n] for n in order], order.index(0))

    return items.map(shuffle_choices)


def letter(item: dict[str, Any], replies: list[str]) -> dict[str, int]:
    return {"acc": int(_extract_letter(item, replies[0]) == item["letter"])}


def boxed(item: dict[str, Any], replies: list[str]) -> dict[str, int]:
    from math_verify import parse, verify

    provided = _extract_formula(replies[0])
    if provided is None:
        return {"acc": 0}
    # Its time limit is an alarm signal, which only the main thread can have.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    right, answer = (parse(text, parsing_timeout=seconds) for text in (f"\\boxed{{{item['answer']}}}", provided))
    return {"acc": int(verify(right, answer, timeout_seconds=seconds))}


def is_unread(item: dict[str, Any], reply: str) -> bool:
    """Return whether `reply` has no readable answer to a multiple-choice or MATH item. It then counts as wrong."""
    if "letter" in item:
        return _extract_letter(item, reply) is None
    return "problem" in item and _extract_formula(reply) is None


def _extract_letter(item: dict[str, Any], reply: str) -> str | None:
    return read_letter(reply, dict(re.findall(r"^([A-D])\) (.*)", item.get("options", ""), re.MULTILINE)))


def _extract_formula(reply: str) -> str | None:
    """Return the last box, or else a closing line that states the answer."""
    _, box, rest = reply.replace("\\fbox", "\\boxed").rpartition("\\boxed")
    if not box:
        stated = _STATED.search(reply.replace("**", "").strip())
        return f"\\boxed{{{stated[1]}}}" if stated else None
    if not rest.lstrip().startswith("{"):
        bare = re.match(r" ([^\s$]+)", rest)
        return f"\\boxed{{{bare[1].rstrip('.')}}}" if bare else None
    depth = 0
    for end, character in enumerate(rest, 1):
        depth += (character == "{") - (character == "}")
        if character == "}" and not depth:
            return box + rest[:end].lstrip()
    return None


def holds_answer(item: dict[str, Any], replies: list[str]) -> dict[str, int]:
    return {
        "acc": int(bool(re.search(build_phrase_pattern(item["answer"]), normalize_text(replies[0]), re.IGNORECASE)))
    }
