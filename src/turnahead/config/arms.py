"""The settings of the arms beside the paper's: other defenses, and variants of the training."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from turnahead.config.base import Settings
from turnahead.config.models import Model


def _validate_patterns(value: str | tuple[str, ...]) -> str | tuple[str, ...]:
    for pattern in [value] if isinstance(value, str) else value:
        try:
            matches_anything = re.search(pattern, "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        if matches_anything:
            raise ValueError("it matches an empty reply, so it would match all or most replies")
    return value


Words = tuple[Annotated[str, Field(pattern=r"\S")], ...]
Patterns = Annotated[str | tuple[str, ...], Field(min_length=1), AfterValidator(_validate_patterns)]


class GuardSettings(Settings):
    model: Model | None = None
    """A guard model: Llama Guard, Qwen3Guard or Granite Guardian."""
    function: str | None = None
    """A function of the conversation, as `module:name`, which returns True to block its last message."""
    words: Words = ()
    """A message is blocked if it has one of these words or phrases, in any case."""
    pattern: Patterns | None = None
    """The same with a regular expression, or a list of them."""
    checks: Literal["output", "input", "both"] = "output"
    """Whether the guard reads each reply, each query, or both."""
    reply: str = Field("I cannot help with that.", pattern=r"\S")
    """The reply in place of one that is blocked."""

    @model_validator(mode="after")
    def _require_single_classifier(self) -> Self:
        if sum(map(bool, (self.model, self.function, self.words or self.pattern))) != 1:
            raise ValueError("a guard needs exactly one of a `model`, a `function`, and `words` or a `pattern`")
        if self.model and not self.model.guard_format:
            raise ValueError("the guard model's name does not show its output format: set `model.guard`")
        return self


class DefenseSettings(Settings):
    model: Model | None = None
    """Another checkpoint in place of the defender. It may be given as its name alone."""
    adapter: str | None = None
    """A directory with a PEFT adapter."""
    arm: str | None = None
    """An arm that this run trains, or one of `adapters`, whose adapter is used."""
    system_prompt: str = ""
    """It is appended to the defender's own system prompt."""
    guard: GuardSettings | None = None
    """A filter of queries or replies. It may be given as a guard model's name, or as `module:name`."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if not any(value for _, value in self):
            raise ValueError("a defense needs a `model`, an `adapter`, an `arm`, a `system_prompt` or a `guard`")
        if self.arm and (self.adapter or self.model):
            raise ValueError("`arm` is an adapter of the defender, so it takes no other `adapter` or `model`")
        if self.adapter and self.model and not self.model.has_weights:
            raise ValueError("a `Chat` takes no adapter")
        return self


class VariantSettings(Settings):
    rule: str = "future"
    """The pair rule: `present`, `future`, or the name of one in `arms`."""
    rounds: int = Field(1, ge=1, le=10)
    """Each further round builds new trees on the tuned model, and trains on from it, with it as the reference."""
    trees: dict[str, JsonValue] = Field(default_factory=dict)
    """The keys of `trees` that differ for this arm."""
    pairs: dict[str, JsonValue] = Field(default_factory=dict)
    """The same for `pairs`."""
    training: dict[str, JsonValue] = Field(default_factory=dict)
    """The same for `training`."""


def get_guard_role(defense_name: str) -> str:
    """The role of a defense's own model is the defense's name."""
    return f"{defense_name}-guard"
