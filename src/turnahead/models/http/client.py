"""One server as a back end: chat completions by the right model or adapter, over the wrapped transport."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from turnahead.chat import Finish, Message, Reply, Sampling
from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.errors import StageFailed
from turnahead.formats import Format
from turnahead.models.backend import MeteredReply, ProbedToken
from turnahead.models.http.capabilities import ADAPTER_PREFIX, ServerCapabilities
from turnahead.models.http.response import HttpResponse
from turnahead.models.http.retry import RetriesExhaustedError, RetryingTransport, check_status
from turnahead.models.http.throttling import ConnectionWindow, RateLimitedTransport
from turnahead.models.http.transport import HttpTransport, TransientError, read_api_key
from turnahead.models.http.truncation import TruncationCheck
from turnahead.models.http.wire import (
    Body,
    MalformedResponseError,
    build_greeting_body,
    build_probe_body,
    build_request_body,
    parse_choice,
    read_reply,
)
from turnahead.system.log import get_logger
from turnahead.system.terminal import LOG_EVERY

logger = get_logger(__name__)

_HINTS = {401: "check `key_env`", 403: "check `key_env`", 404: "check the address (with /v1) and the model's name"}
_HINTS |= {402: "the account is out of credit", 429: "the key's credit or budget is spent"}
_REQUEST_SPECIFIC_STATUSES = (200, 500, 502)
"""The statuses with which one request can fail at every attempt, as on a model's malformed output (vllm#23567)."""


class _NoReplyError(Exception):
    """The server works, and will not answer this one request."""

    def __init__(self, finish: Finish) -> None:
        self.finish = finish


@dataclass(frozen=True)
class LocalServer:
    """What is known of a server that the kit started itself."""

    api_key: str | None = None
    socket_path: Path | None = None
    check_alive: Callable[[], None] = lambda: None
    """Called before each retry. It raises if the server's process has ended."""
    has_clamped_context: bool = False
    """The model has fewer positions than the context for which the profile's token limits were chosen."""


def get_adapter_name(adapter: Path) -> str:
    """Return the name that a server gives an adapter. Its directory is named after its digest."""
    return ADAPTER_PREFIX + adapter.name


class HttpModel:
    def __init__(
        self,
        role: str,
        endpoint: Endpoint,
        model: Model,
        machine: Machine,
        chat_format: Format | None = None,
        remember: Callable[[str, str], str] | None = None,
        server: LocalServer | None = None,
    ) -> None:
        self._description = f"the {role}'s server at {endpoint.url}"
        self._role, self._model, self._format = role, model, chat_format or Format.from_setting(model.reasoning)
        self._is_local_server, self._server = server is not None, server or LocalServer()
        api_key = read_api_key(role, endpoint) or self._server.api_key
        self._http = HttpTransport(endpoint, machine.timeout, api_key, self._server.socket_path)
        rate_limited = RateLimitedTransport(self._http, machine.backoff, endpoint.requests_per_minute)
        self._transport = RetryingTransport(rate_limited, machine, self._server.check_alive, self._log_periodically)
        self._connections = ConnectionWindow(machine.connections)
        self._capabilities = ServerCapabilities(model, remember or dict[str, str]().setdefault)
        self._truncation = TruncationCheck(self._count_prompt_tokens)
        self._setup_lock = asyncio.Lock()
        self._is_vllm: bool | None = None
        self._loaded_adapters: set[Path] = set()
        self._next_log_at = 0.0

    async def close(self) -> None:
        await self._http.close()

    async def chat(
        self, adapter: Path | None, messages: Sequence[Message], sampling: Sampling, seed: int
    ) -> MeteredReply:
        body = None
        try:
            name = await self._get_served_name(adapter)
            body = build_request_body(name, self._model, self._format, messages, sampling, seed, bool(self._is_vllm))
            return await self._generate_reply(adapter, body)
        except _NoReplyError as error:
            return MeteredReply(Reply("", error.finish))
        except RetriesExhaustedError as error:
            if body and error.status in _REQUEST_SPECIFIC_STATUSES and await self._is_request_specific_failure(body):
                return MeteredReply(Reply("", "error"))
            raise StageFailed(f"{self._description} {error}") from None

    async def probe(self, adapter: Path | None, messages: Sequence[Message]) -> list[ProbedToken]:
        try:
            name = await self._get_served_name(adapter)
            body = build_probe_body(name, self._model, self._format, messages, bool(self._is_vllm))
            answer = await self._request_completion(adapter, body)
            return [
                ProbedToken(entry.get("token", ""), [float(top["logprob"]) for top in entry["top_logprobs"]])
                for entry in answer.value["choices"][0]["logprobs"]["content"]
            ]
        except RetriesExhaustedError as error:
            raise StageFailed(f"{self._description} {error}") from None
        except _NoReplyError, LookupError, TypeError:
            raise StageFailed(
                f"{self._description} gives no log-probabilities, so an adapter cannot be proved"
            ) from None

    async def _generate_reply(self, adapter: Path | None, body: Body) -> MeteredReply:
        answer = await self._request_completion(adapter, body)
        token_limit = None if self._is_local_server else self._capabilities.get_token_limit(body)
        metered = read_reply(answer, body, self._format, token_limit)
        if not self._is_vllm and await self._truncation.was_truncated(body, answer):
            return metered._replace(reply=Reply("", "overflow"))
        return metered

    async def _request_completion(self, adapter: Path | None, body: Body) -> HttpResponse:
        """Return a completion by the model or the adapter that `body` names."""
        answer = await self._send_adapted(body)
        if answer.status == 404 and adapter is not None:  # A server that restarted has forgotten it.
            self._loaded_adapters.discard(adapter)
            await self._get_served_name(adapter)
            answer = await self._send_adapted(body)
        if answer.is_overflow and self._server.has_clamped_context:
            # vLLM rejects a `max_tokens` beyond the context. Without one, it generates up to the context's end.
            answer = await self._send_adapted({name: value for name, value in body.items() if name != "max_tokens"})
        if answer.is_overflow or answer.is_filtered:
            raise _NoReplyError("overflow" if answer.is_overflow else "filtered")
        if answer.status != 200:
            raise StageFailed(
                f"{self._description} answered {answer.cause}: {_HINTS.get(answer.status, 'see its log')}"
            )
        served_name = str(answer.value.get("model") or "")
        if expected_name := self._capabilities.find_name_mismatch(body["model"], served_name):
            raise StageFailed(
                f"{self._description} answered as {served_name[:80]!r}, not as {expected_name!r}. If you have changed "
                f"the model, give models.{self._role}.revision a new label"
            )
        return answer

    async def _send_adapted(self, body: Body) -> HttpResponse:
        """Send `body` with the fields that the server accepts, which its rejections show."""
        async with self._connections:
            while True:
                sent, answer = await self._capabilities.send_request(body, self._post_completion)
                if answer.status == 200 or answer.is_overflow or answer.is_filtered:
                    return answer
                # Filters and limits have many wordings. If the same fields pass with other text, the text was rejected.
                if answer.is_refusal and await self._get_status(build_greeting_body(sent)) == 200:
                    self._log_periodically(
                        f"it refuses some texts with {answer.cause}. Each is counted as a server error"
                    )
                    raise _NoReplyError("error")
                if final_answer := await self._capabilities.negotiate_request(
                    body, sent, answer, self._post_completion
                ):
                    return final_answer

    async def _post_completion(self, body: Body, retries: int | None = None) -> HttpResponse:
        answer = await self._transport.send("chat/completions", body, _check_completion, retries)
        if answer.status == 200:
            self._connections.grow_window(1)
        return answer

    async def _get_status(self, body: Body) -> int | None:
        """Return the status of one attempt, or None if it failed transiently."""
        try:
            return (await self._post_completion(body, retries=0)).status
        except RetriesExhaustedError:
            return None

    async def _is_request_specific_failure(self, body: Body) -> bool:
        """Return whether the server answers another request and still fails on this one."""
        post_once, is_server_healthy = partial(self._post_completion, retries=0), False
        try:
            is_server_healthy = (await self._capabilities.send_request(build_greeting_body(body), post_once))[
                1
            ].status == 200
            return is_server_healthy and (await self._capabilities.send_request(body, post_once))[1].status != 200
        except RetriesExhaustedError as error:
            return is_server_healthy and error.status in _REQUEST_SPECIFIC_STATUSES

    async def _count_prompt_tokens(self, body: Body) -> int | None:
        async with self._connections:
            _, answer = await self._capabilities.send_request(body, self._post_completion)
        return answer.get_token_count("prompt_tokens")

    async def _get_served_name(self, adapter: Path | None) -> str:
        def needs_setup() -> bool:
            return self._is_vllm is None or (adapter is not None and adapter not in self._loaded_adapters)

        if needs_setup():
            async with self._setup_lock:
                if needs_setup():
                    await self._set_up_server(adapter)
        return get_adapter_name(adapter) if adapter else self._model.name

    async def _set_up_server(self, adapter: Path | None) -> None:
        owners = (await self._transport.send("models", None, _check_optional_route)).models
        self._capabilities.listed, self._is_vllm = list(owners), "vllm" in owners.values()
        if self._is_vllm:  # It queues requests, and has no rate limit.
            self._connections.grow_window(self._connections.max_size)
        if adapter is None:
            return
        if (name := get_adapter_name(adapter)) not in owners:
            body = {"lora_name": name, "lora_path": str(adapter)}
            answer = await self._transport.send("load_lora_adapter", body, _check_optional_route)
            if answer.status != 200:
                raise StageFailed(
                    f"{self._description} cannot load an adapter (HTTP {answer.status}). Have it serve {adapter} as "
                    f"{name}, or leave out the defender's endpoint to run the defender here"
                )
        self._loaded_adapters.add(adapter)

    def _log_periodically(self, message: str) -> None:
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + LOG_EVERY
            logger.info(f"{self._description}: {message}")


def _check_completion(answer: HttpResponse) -> None:
    check_status(answer)
    if answer.status == 200:
        try:
            parse_choice(answer)
        except MalformedResponseError:
            status = (
                answer.status if isinstance(answer.value, dict) else 0
            )  # Truncated JSON is no fault of the request.
            raise TransientError("its answer is not a whole chat completion", status) from None


def _check_optional_route(answer: HttpResponse) -> None:
    """Some servers answer 500 on a route that they lack."""
    if answer.status != 500:
        check_status(answer)
