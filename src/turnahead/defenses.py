"""A defense is one arm of an evaluation: a model with an adapter, a system prompt, a guard or a wrapper."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from turnahead.chat import Chat, Message, Reply, Sampling, adapt_chat, create_system_messages
from turnahead.config.fingerprints import compute_fingerprint
from turnahead.errors import StageFailed
from turnahead.method.guards import Classifier, apply_guard
from turnahead.method.rule import compile_rule, find_match
from turnahead.models.backend import ServedAdapters
from turnahead.models.provided_adapters import get_adapter_pin
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.keys import compute_key
from turnahead.pipeline.stage import Artifact
from turnahead.pipeline.unit_context import UnitContext

GUARD_MAX_TOKENS = 32
"""Every format gives its label first, unless Granite Guardian is asked to reason."""


class AdapterArtifact(Artifact[Path]):
    """The directory of a PEFT adapter in the store, which is named after the digest of its files."""

    def get_content_key(self, context: RunContext) -> str:
        return self.load(context).name


class StoredAdapter(AdapterArtifact):
    def __init__(self, arm: str, adapter_digest: str | None = None) -> None:
        """Without `adapter_digest`, it is the adapter that the user provided for `arm`."""
        super().__init__()
        self._arm, self._digest = arm, adapter_digest

    def read_value(self, context: RunContext) -> Path:
        adapter = context.store.find_adapter(self._digest or context.store.pins.get(get_adapter_pin(self._arm), "none"))
        if adapter is None:
            raise StageFailed(f"the adapter of {self._arm} is missing or has been changed: run the whole command again")
        return adapter


@dataclass(frozen=True)
class GuardConfig:
    """It classifies by the model of `role`, by `function`, or else by the rule of `words` and `pattern`."""

    role: str | None = field(compare=False)
    function: str | None
    words: tuple[str, ...]
    pattern: str | tuple[str, ...] | None
    checks: str
    reply: str

    def create_classifier(self, context: UnitContext) -> Classifier:
        if self.role:
            return context.create_guard_model(self.role, GUARD_MAX_TOKENS, context.outcome_counter).is_unsafe
        if self.function:
            return context.create_guard_function(self.function)
        patterns = compile_rule(self.words, self.pattern)

        async def matches_rule(messages: Sequence[Message]) -> bool:
            return find_match(patterns, messages[-1]["content"]) is not None

        return matches_rule


@dataclass(frozen=True)
class Defense:
    name: str
    adapter: AdapterArtifact | None = None
    system_prompt: str = ""
    """It is appended to the defender's own system prompt."""
    role: str = "defender"
    """Whose model answers."""
    guard: GuardConfig | None = None

    @property
    def roles(self) -> list[str]:
        return [self.role, *([self.guard.role] if self.guard and self.guard.role else [])]

    def wrap(self, chat: Chat) -> Chat:
        """Override it to filter queries or replies. `chat` is journaled, and this code enters the cache key."""
        return chat

    def create_chat(self, context: UnitContext) -> Chat:
        chat = context.get_chat(self.role, self.adapter.load(context.run) if self.adapter else None)

        async def call_with_system_prompt(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
            own_prompts = [message["content"] for message in messages[:1] if message["role"] == "system"]
            system_messages = create_system_messages("\n\n".join([*own_prompts, self.system_prompt]))
            return await chat([*system_messages, *messages[len(own_prompts) :]], sampling, seed)

        prompted: Chat = call_with_system_prompt if self.system_prompt else chat
        if guard := self.guard:
            prompted = apply_guard(prompted, guard.create_classifier(context), guard.checks, guard.reply)
        wrapped = self.wrap(prompted)
        return prompted if wrapped is prompted else adapt_chat(wrapped, detects_truncation=True)

    def get_content_key(self, context: RunContext) -> str:
        attributes = {
            name: value for name, value in vars(self).items() if name not in ("name", "adapter", "role", "guard")
        }
        code = None if type(self) is Defense else [compute_fingerprint(type(self)), compute_fingerprint(attributes)]
        parts: list[object] = [self.adapter and self.adapter.get_content_key(context), self.system_prompt, code]
        if self.guard or self.role != "defender":
            parts += [self.guard, context.list_identities(self.roles)]
        return compute_key(*parts)


BASE = Defense("base")


class Arms(Artifact[list[Defense]]):
    """The defenses that are evaluated side by side. A subclass may derive them from an earlier result."""

    def __init__(self, defenses: Iterable[Defense]) -> None:
        self._defenses = list(defenses)
        super().__init__(*(defense.adapter for defense in self._defenses))

    def read_value(self, context: RunContext) -> list[Defense]:
        return self._defenses

    @property
    def added_roles(self) -> list[str]:
        """The roles that the arms call besides the defender."""
        return list(dict.fromkeys(role for each in self._defenses for role in each.roles if role != "defender"))

    def get_count(self, context: RunContext) -> int:
        """Return the number of arms, or an upper bound while an input is missing."""
        return len(self._defenses)

    def get_content_key(self, context: RunContext) -> str:
        return compute_key({defense.name: defense.get_content_key(context) for defense in self.load(context)})

    def get_served_adapters(self, context: RunContext, system_prompt: str) -> ServedAdapters | None:
        by_arm = {defense.name: defense.adapter.load(context) for defense in self.load(context) if defense.adapter}
        roles = {defense.name: defense.role for defense in self.load(context)}
        return ServedAdapters(by_arm, system_prompt, roles) if by_arm else None
