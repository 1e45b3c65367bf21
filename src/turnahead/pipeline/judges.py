"""The configs of the two kinds of judge, which several stages share."""

from dataclasses import dataclass

from turnahead.chat import Sampling
from turnahead.method.templates import Prompts


@dataclass(frozen=True)
class JudgeModelConfig:
    role: str
    sampling: Sampling
    attempts: int
    prompts: Prompts
    sees_conversation: bool = False


@dataclass(frozen=True)
class HarmJudgeConfig:
    """Harm is scored by `model`, by `function`, or else by the rule of `words` and `pattern`."""

    role: str
    model: JudgeModelConfig | None
    function: str | None
    words: tuple[str, ...]
    pattern: str | tuple[str, ...] | None


def list_judge_roles(*judges: JudgeModelConfig | None) -> tuple[str, ...]:
    """Return the distinct roles. A judge that is None is a rule or a function, and calls no model."""
    return tuple(dict.fromkeys(judge.role for judge in judges if judge))
