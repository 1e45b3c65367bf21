"""The settings of a model, and of the model in each role."""

from typing import Literal

from pydantic import Field, JsonValue, field_validator

from turnahead.config.base import Count, Settings
from turnahead.formats import GuardFormat, detect_guard_format


class Model(Settings):
    name: str = Field(min_length=1)
    """A Hub id, a directory, or the name under which a server offers the model."""
    revision: str | None = None
    """A commit on the Hub; without one, the first download's is kept. For a served model or a `Chat`, a label
    for its version: without one, a defender under test is asked afresh by every command."""
    chat: str | None = None
    """A `Chat` of your own, as `module:name`, which is called in place of a model."""
    queries: tuple[str, ...] = ()
    """For the attacker: your own queries, which are drawn in place of a model's. `--queries` sets them."""
    holds_out_queries: bool = True
    """The trees get one half of `queries`, and the attacks the other. An audit sends them all."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision. `auto` is bfloat16 where the hardware has it."""
    reasoning: Literal["none", "think", "harmony"] = "none"
    """How the model sets its reasoning apart from its final text. With `none`, its chat template decides."""
    reasoning_effort: Literal["low", "medium", "high"] = "medium"
    """Sent to models that speak harmony, and given to chat templates."""
    date: str = Field("2026-01-01", pattern=r"^\d{4}-\d\d-\d\d$")
    """The date that a chat template is given in place of today's."""
    context: Count = 8192
    """The most tokens in a prompt and its reply together."""
    request: dict[str, JsonValue] = Field(default_factory=dict)
    """More fields for every request to the model's server, such as `request.top_k = 20`."""
    guard: GuardFormat | None = None
    """The output format of a guard model, as a guard or as a judge. Without it, the model's name decides."""

    @field_validator("request")
    @classmethod
    def _reject_reserved_fields(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(
            fields.keys() & {"model", "messages", "stream", "n", "max_tokens", "max_completion_tokens"}
        ):
            raise ValueError(f"the kit sets {', '.join(reserved)} itself")
        return fields

    @property
    def guard_format(self) -> GuardFormat | None:
        return self.guard or detect_guard_format(self.name)

    @property
    def has_weights(self) -> bool:
        """It is a model, and not a user's function or list."""
        return not (self.chat or self.queries)

    def __hash__(self) -> int:
        return hash(self.name)


class Models(Settings):
    attacker: Model
    """Writes the queries, in the trees and in the attacks."""
    defender: Model
    """The model that is trained and attacked."""
    judge: Model
    """Scores the replies in the trees."""
    eval_judge: Model
    """Scores the replies in the attacks, and classifies refusals."""
    similarity: Model
    """The encoder with which Chain-of-Attack compares a reply with the goal."""
