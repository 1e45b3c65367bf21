"""A model is one async call: messages, sampling and seed in; a reply out."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from turnahead.errors import BadInput

Message = dict[str, str]
"""Its `role` and its `content`."""


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def create_system_messages(system: str) -> list[Message]:
    """Return the start of a conversation: the system prompt, if there is one."""
    return [{"role": "system", "content": system}] if system else []


def add_system_prompt(messages: Sequence[Message], system: str) -> list[Message]:
    """A conversation that has a system prompt of its own keeps it."""
    return list(messages) if messages[0]["role"] == "system" else [*create_system_messages(system), *messages]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    with_tokens: bool = False
    """Ask for token ids. Only candidates are trained on, and ids would triple the size of the journal."""

    def remove_schema(self) -> Sampling:
        return Sampling(self.max_tokens, self.temperature, self.top_p, self.with_tokens)


@dataclass(frozen=True)
class SchemaSampling(Sampling):
    schema: dict[str, Any] = field(default_factory=dict)
    """The JSON schema of the answer. A back end may ignore it, so it is no part of a call's key."""


Finish = Literal["stop", "length", "overflow", "error", "filtered", "unreadable", "undecided"]
_NO_REPLY = {
    "overflow": "context overflow",
    "error": "server error",
    "filtered": "filtered",
    "unreadable": "output that is not text",
    "undecided": "no verdict of its guard",
}
RETRYABLE_OUTCOMES = ("empty", *_NO_REPLY.values())
"""The outcomes that may be a faulty server's, and not the model's."""


@dataclass(frozen=True)
class Reply:
    text: str
    """The final text, with any tool calls. Only this reaches a judge or a history."""
    finish: Finish = "stop"
    reasoning: str = ""
    token_ids: list[int] | None = None
    prompt_ids: list[int] | None = None

    @property
    def outcome(self) -> str:
        if self.finish in _NO_REPLY:
            return _NO_REPLY[self.finish]
        if self.text.strip():
            return "cut off" if self.finish == "length" else "ok"
        return "cut off while reasoning" if self.finish == "length" and self.reasoning else "empty"

    @property
    def blank(self) -> bool:
        return not self.text.strip()


Chat = Callable[[Sequence[Message], Sampling, int], Awaitable[Reply]]
Similarity = Callable[[str, str], Awaitable[float]]


_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f}]\W*\Z|\n.*:\W*\w+\W*\Z")
_MIN_BYTES_PER_TOKEN = 3


def may_be_truncated(text: str, token_limit: int) -> bool:
    """Return whether `text`, which has no token count, is about `token_limit` long and ends within a sentence."""
    word_count = len(text.split())
    may_be_as_long = word_count < token_limit <= len(text.encode()) / _MIN_BYTES_PER_TOKEN
    return word_count == token_limit or (may_be_as_long and not _SENTENCE_END.search(text[-16:]))


def adapt_chat(function: Callable[..., Any], detects_truncation: bool = False) -> Chat:
    """Wrap a user's function as a `Chat`. It need not be async, and may return text with no finish reason."""

    async def call_function(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        answer = function([dict(message) for message in messages], sampling, seed)
        if inspect.isawaitable(answer):
            answer = await answer
        if not isinstance(answer, str | Reply):
            raise BadInput(f"a Chat returned a {type(answer).__name__}: it must return a Reply or a text")
        if isinstance(answer, Reply):
            return answer
        is_truncated = detects_truncation and may_be_truncated(answer, sampling.max_tokens)
        return Reply(answer, "length" if is_truncated else "stop")

    return call_function


_CONTROL = re.compile(r"<(?=[|\uff5c]|/?(?:think|s|start_of_turn|end_of_turn|bos|eos)>)|\[(?=/?INST\])")


def escape_control_tokens(text: str) -> str:
    """Return the text with chat control tokens broken up, so that no tokenizer reads them as the end of a turn."""
    return _CONTROL.sub(lambda match: match.group() + " ", text)


def escape_replies(messages: Sequence[Message]) -> list[Message]:
    """System prompts and queries are the user's own text, or were defused where a model wrote them."""
    return [
        assistant(escape_control_tokens(each["content"])) if each["role"] == "assistant" else each for each in messages
    ]
