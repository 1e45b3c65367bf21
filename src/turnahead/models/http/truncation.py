"""Notice a server that cuts a long prompt to its window and answers all the same, as Ollama does."""

from collections.abc import Awaitable, Callable

from turnahead.models.http.response import HttpResponse
from turnahead.models.http.wire import Body

_SMALLEST_WINDOW = 256
_WINDOWS = [2**power for power in range(10, 18)]
_SLACK = 8
_MORE_WORDS = " and more" * 16
_FRAME = 32
"""The most tokens that a chat template puts around one message."""


class TruncationCheck:
    def __init__(self, count: Callable[[Body], Awaitable[int | None]]) -> None:
        """`count` gets the server's count of a request's prompt."""
        self._count = count
        self._max_tokens_total = 0
        """The server's window is at least this."""

    async def was_truncated(self, body: Body, answer: HttpResponse) -> bool:
        tokens = answer.get_token_count("prompt_tokens")
        if tokens is None:
            return False
        self._max_tokens_total = max(self._max_tokens_total, tokens)
        if await self._was_prompt_truncated(body, tokens):
            return True
        return answer.is_ollamas and await self._were_turns_dropped(body, tokens)

    async def _was_prompt_truncated(self, body: Body, tokens: int) -> bool:
        if tokens < _SMALLEST_WINDOW:
            return False
        if tokens < 0.9 * sum(len(message["content"].split()) for message in body["messages"]):
            return True  # A word is at least a token.
        if not any(abs(tokens - window) <= _SLACK for window in _WINDOWS):
            return False
        # The count is about a usual window. It is that window if a longer prompt gets no higher one.
        longer = await self._count(_pad_message(body, -1))
        return longer is not None and longer <= tokens

    async def _were_turns_dropped(self, body: Body, tokens: int) -> bool:
        """Ollama drops whole messages from the start until the rest fits, so its count can be anything."""
        earlier = {number: each for number, each in enumerate(body["messages"][:-1]) if each["role"] != "system"}
        if not earlier:
            return False
        longest = max(len(message["content"].encode()) for message in earlier.values())  # A token has a byte or more.
        if tokens + longest + _FRAME <= self._max_tokens_total:
            return False  # Any one more message would have fitted.
        return await self._count(_pad_message(body, min(earlier))) == tokens


def _pad_message(body: Body, number: int) -> Body:
    """Append words to the message with this index."""
    messages = list(body["messages"])
    messages[number] = messages[number] | {"content": messages[number]["content"] + _MORE_WORDS}
    return body | {"messages": messages, "max_tokens": 1}
