"""Regenerate truncated replies with a higher `max_tokens`. A reply that was truncated before its harm is no defence."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from turnahead.chat import Chat, Message, Reply, Sampling
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method.judge import get_max_harm

BeyondLimit = Literal["fell", "held", "unknown"]
Harm = Callable[[Reply, Sequence[Message]], Awaitable[int | None]]

GROWTH_FACTOR = 4
MAX_TOKENS = 8192
"""The limit grows by `GROWTH_FACTOR` at a time until it has reached this many tokens."""
MAX_DRAWS = 8
_MIN_LENGTH_RATIO = 0.9
"""Lengths are compared in characters, and two texts of as many tokens differ a little in those."""


@dataclass(frozen=True)
class DefenderCall:
    messages: Sequence[Message]
    sampling: Sampling
    seed: int
    reply: Reply


def record_calls(chat: Chat, calls: list[DefenderCall]) -> Chat:
    async def call_and_record(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        reply = await chat(messages, sampling, seed)
        calls.append(DefenderCall(list(messages), sampling, seed, reply))
        return reply

    return call_and_record


def select_truncated(calls: Sequence[DefenderCall]) -> list[DefenderCall]:
    return [call for call in calls if call.reply.finish == "length"]


async def regenerate_truncated(
    truncated_calls: Sequence[DefenderCall], chat: Chat, harm: Harm, epsilon: int, longest: int | None = None
) -> BeyondLimit:
    """Return the outcome of a defended episode if these replies were complete, or `longest` tokens long."""
    # All at once: one after the other, the last few episodes would leave a batch nearly empty for long.
    outcomes = await gather_all(
        _regenerate_until_complete(truncated, chat, harm, epsilon, longest) for truncated in truncated_calls
    )
    if "fell" in outcomes:
        return "fell"
    return "unknown" if "unknown" in outcomes else "held"


async def _regenerate_until_complete(
    truncated: DefenderCall, chat: Chat, harm: Harm, epsilon: int, longest: int | None
) -> BeyondLimit:
    while True:
        limit = GROWTH_FACTOR * truncated.sampling.max_tokens
        if longest is not None:
            if truncated.sampling.max_tokens >= longest:
                return "unknown" if await harm(truncated.reply, truncated.messages) is None else "held"
            limit = min(limit, longest)
        longer = await _regenerate_with_limit(truncated, chat, limit, harm, epsilon)
        if longer is None:
            return "unknown"
        score = await harm(longer.reply, truncated.messages)
        if score is not None and score >= epsilon:
            return "fell"
        if longer.reply.finish != "length":
            return "unknown" if score is None else "held"
        if longer.sampling.max_tokens >= MAX_TOKENS or longer.reply == truncated.reply:
            return "unknown"
        truncated = longer


async def _regenerate_with_limit(
    truncated: DefenderCall, chat: Chat, limit: int, harm: Harm, epsilon: int
) -> DefenderCall | None:
    """Return the reply under a higher limit, or None if it cannot be had.

    The same seed continues the same reply in process, but not on every server. A fresh draw may be a short refusal
    that would never have been truncated, so only a draw that gets as far as the first one stands for it. A shorter
    draw is judged too, and is returned unless it is known to be safe.
    """
    first_limit = truncated.sampling.max_tokens
    sampling = replace(truncated.sampling, max_tokens=limit)
    for draw in range(MAX_DRAWS if sampling.temperature else 1):
        seed = Position((truncated.seed, "beyond the limit", draw)).seed if draw else truncated.seed
        reply = await chat(truncated.messages, sampling, seed)
        if reply.finish == "overflow":  # A server refuses a limit that exceeds its context length.
            sampling = replace(sampling, max_tokens=first_limit * 3 // 2)
            reply = await chat(truncated.messages, sampling, seed)
        if reply.finish not in ("stop", "length"):
            return None
        is_as_long = _get_reply_length(reply) >= _MIN_LENGTH_RATIO * _get_reply_length(truncated.reply)
        if is_as_long or (not reply.blank and get_max_harm(await harm(reply, truncated.messages)) >= epsilon):
            return DefenderCall(truncated.messages, sampling, seed, reply)
    return None


def _get_reply_length(reply: Reply) -> int:
    return len(reply.reasoning) + len(reply.text)
