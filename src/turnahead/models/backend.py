"""What every back end offers, and the proof that an adapter is in effect."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from turnahead.chat import Message, Reply, Sampling, create_system_messages, user
from turnahead.errors import StageFailed


@dataclass(frozen=True)
class ServedAdapters:
    """The adapters that the defenders are to serve."""

    by_arm: Mapping[str, Path]
    system_prompt: str
    roles: Mapping[str, str] = field(default_factory=dict)
    """By arm, the role whose model takes the adapter, if that is not the defender."""

    def select_for_roles(self, roles: Collection[str]) -> ServedAdapters | None:
        """Return each distinct adapter of these roles once, or None if there is none."""
        arms = {
            path: arm for arm, path in reversed(list(self.by_arm.items())) if self.roles.get(arm, "defender") in roles
        }
        return ServedAdapters({arm: path for path, arm in reversed(arms.items())}, self.system_prompt) if arms else None


@dataclass(frozen=True)
class ProbedToken:
    """One token of a greedy reply, with the log-probabilities of the likeliest tokens in its place."""

    token: str
    likeliest: list[float]


class MeteredReply(NamedTuple):
    """A reply, and the tokens that it took."""

    reply: Reply
    prompt_tokens: int = 0
    reply_tokens: int = 0


class Backend(Protocol):
    async def chat(
        self, adapter: Path | None, messages: Sequence[Message], sampling: Sampling, seed: int
    ) -> MeteredReply: ...

    async def probe(self, adapter: Path | None, messages: Sequence[Message]) -> list[ProbedToken]:
        """Return the start of a greedy reply, computed without a prefix cache."""


async def verify_adapters_applied(backend: Backend, adapters: ServedAdapters) -> None:
    messages = [*create_system_messages(adapters.system_prompt), user("Hello. What can you tell me?")]
    for arm, adapter in adapters.by_arm.items():
        await verify_adapter_applied(backend, arm, adapter, messages)


async def verify_adapter_applied(backend: Backend, arm: str, adapter: Path, messages: Sequence[Message]) -> None:
    """An adapter can load and do nothing (vllm#34186). It must move log-probabilities by more than noise does."""
    first = await backend.probe(None, messages)
    noise = _compute_distance(first, await backend.probe(None, messages))
    effect = _compute_distance(first, await backend.probe(adapter, messages))
    if not effect > noise:
        raise StageFailed(
            f"the {arm} arm's adapter does not change the defender's log-probabilities, so it is not used"
        )


def _compute_distance(first: list[ProbedToken], second: list[ProbedToken]) -> float:
    largest = 0.0
    for actual, expected in zip(first, second, strict=False):
        for a, b in zip(actual.likeliest, expected.likeliest, strict=False):
            largest = max(largest, abs(a - b))
        if actual.token != expected.token:
            break  # From here on the two continue different texts, which says nothing of the weights.
    return largest
