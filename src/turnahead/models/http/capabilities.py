"""What one server wants otherwise than the protocol has it, learned from its answers."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from turnahead.config.models import Model
from turnahead.formats import Format
from turnahead.models.http.response import HttpResponse
from turnahead.models.http.wire import Body

Send = Callable[[Body], Awaitable[HttpResponse]]

ADAPTER_PREFIX = "turnahead-"
_SYSTEM = "system prompt"
_OPTIONAL_FIELDS = {
    "response_format": "response_format|json_schema|guided|structured|grammar",
    "return_token_ids": "return_token_ids",
    "skip_special_tokens": "skip_special_tokens",
    "reasoning_effort": "reasoning_effort",
    "stream": "stream",
    "seed": "seed",
    "top_p": "top_p",
    "temperature": "temperature",
    _SYSTEM: "[Ss]ystem|Developer instruction|roles must alternate",
}
"""What a request can do without, least important first, and the words by which a server names it."""
_FACTS = {
    "max_tokens": "takes max_completion_tokens in place of max_tokens",
    _SYSTEM: "refuses a system prompt, so it went at the start of the first query",
}
_VERSION = r"(@\S+|-\d{4}-?\d\d-?\d\d)?"
"""Servers add a revision or a date to the name that they were asked for."""


@dataclass(frozen=True)
class _RequestChanges:
    fields: frozenset[str] = frozenset()
    """Those that the server does not take as they are."""
    max_tokens_total: int | None = None
    """The highest token limit that it takes."""

    def add_changes(self, *fields: str) -> Self:
        return replace(self, fields=self.fields.union(fields))


class ServerCapabilities:
    def __init__(self, model: Model, remember: Callable[[str, str], str]) -> None:
        """`remember` takes a topic and a fact, and gives the fact that this run first had on that topic."""
        self._model, self._remember = model, remember
        self._changes, self._learning = _RequestChanges(), asyncio.Lock()
        self.listed: list[str] = []
        """The names that the server lists."""

    async def send_request(self, body: Body, send: Send) -> tuple[Body, HttpResponse]:
        """Adapt `body` to the known capabilities and send it. Return what was sent, and the response."""
        sent = self._adapt_body(body, self._changes)
        return sent, await send(sent)

    def get_token_limit(self, body: Body) -> int:
        """Return the `max_tokens` of `body` as the server receives it."""
        return int(min(body["max_tokens"], self._changes.max_tokens_total or body["max_tokens"]))

    async def negotiate_request(self, body: Body, sent: Body, answer: HttpResponse, send: Send) -> HttpResponse | None:
        """Return the response after adapting the request, or None if another request has changed the capabilities
        first.
        """
        async with self._learning:
            if self._adapt_body(body, self._changes) != sent:
                return None
            return await self._search_changes(body, answer, send)

    async def _search_changes(self, body: Body, answer: HttpResponse, send: Send) -> HttpResponse:
        """Only the changes that prove to be needed are kept."""
        changes = self._changes
        while (more := self._suggest_changes(self._adapt_body(body, changes), answer, changes)) != changes:
            changes = more
            answer = await send(self._adapt_body(body, changes))
        if answer.status != 200:
            return answer
        new = changes.fields - self._changes.fields
        # An error that names no field, or that echoes them all, has had more of them left out than need be.
        for field in [field for field in reversed(_OPTIONAL_FIELDS) if field in new and len(new) > 1]:
            fewer = replace(changes, fields=changes.fields - {field})
            if (other := await send(self._adapt_body(body, fewer))).status == 200:
                changes, answer = fewer, other
        self._adopt_changes(changes)
        return answer

    def find_name_mismatch(self, asked: str, served: str) -> str | None:
        """Return the name that the answer should have borne, if it bears another.

        A server may call its model by a file's name or a tag. It is held to the first name that it gave.
        """
        as_asked = bool(re.fullmatch(re.escape(asked) + _VERSION, served))
        if asked.startswith(ADAPTER_PREFIX) or served.startswith(ADAPTER_PREFIX):
            return None if as_asked else asked
        if not served:
            return None
        name = Path(asked if as_asked else served).name[:120]  # No directory of the server's goes into the results.
        first = self._remember("name", f"answers as {name}").removeprefix("answers as ")
        return None if first == name else first

    def _adapt_body(self, body: Body, changes: _RequestChanges) -> Body:
        body = dict(body)
        if changes.max_tokens_total:
            body["max_tokens"] = min(body["max_tokens"], changes.max_tokens_total)
        for field in changes.fields:
            if field == "model":
                body[field] = self._get_short_name() if body[field] == self._model.name else body[field]
            elif field == "max_tokens":
                body["max_completion_tokens"] = body.pop(field)
            elif field == _SYSTEM:
                body["messages"] = Format(folds_system=True).adapt_messages(body["messages"])
            else:
                body.pop(field, None)
        return body

    def _suggest_changes(self, sent: Body, answer: HttpResponse, changes: _RequestChanges) -> _RequestChanges:
        """Return `changes` extended by one that may avoid this error, if any is left to try."""
        if answer.status == 404 and sent["model"] == self._model.name and Path(self._model.name).is_absolute():
            return changes.add_changes("model")
        if not answer.is_refusal or answer.status == 403:
            return changes
        error_message = answer.error_message
        if re.search("max_(completion_|output_)?tokens|maxOutputTokens", error_message):
            if limit := _parse_token_limit(error_message, sent):
                return replace(changes, max_tokens_total=limit)
            is_unsupported = re.search("max_completion_tokens|unsupported", f"{error_message} {answer.cause}".lower())
            if "max_tokens" in sent and is_unsupported:
                return changes.add_changes("max_tokens")
        present = sent.keys() - self._model.request.keys()
        if sent["messages"][0]["role"] == "system":
            present.add(_SYSTEM)
        actual = [field for field in _OPTIONAL_FIELDS if field in present]
        named = [field for field in actual if re.search(rf"\b({_OPTIONAL_FIELDS[field]})", error_message)]
        return changes.add_changes(*(named[:1] or actual))

    def _adopt_changes(self, changes: _RequestChanges) -> None:
        for field in changes.fields - self._changes.fields:
            if field == "model":
                self._remember(field, f"knows the model as {self._get_short_name()}")
            else:
                self._remember(field, _FACTS.get(field, f"refuses {field}, so requests went without it"))
        if changes.max_tokens_total:
            self._remember("token limit", f"allows no token limit above {changes.max_tokens_total:,}")
        self._changes = changes

    def _get_short_name(self) -> str:
        """A server that was started on a relative path knows the directory by that."""
        name = Path(self._model.name).name
        return next((listed for listed in self.listed if Path(listed).name == name), name)


def _parse_token_limit(error_message: str, sent: Body) -> int | None:
    """Return the highest token limit that the error message allows, where it says that ours is too high."""
    if not re.search("too large|at most|less than|maximum|range|<=| > ", error_message):
        return None
    asked = sent.get("max_tokens") or sent["max_completion_tokens"]
    numbers = map(int, re.findall(r"(?<![\w-])\d{4,6}(?![\w-])", error_message))  # No status, and no date in a name.
    return max((number for number in numbers if number < asked), default=None)
