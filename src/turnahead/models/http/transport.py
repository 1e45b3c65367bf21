"""Send one HTTP request to an OpenAI-style server. The rate limit and the retries are wrappers of this."""

import os
from pathlib import Path
from typing import Protocol

import aiohttp
import orjson

from turnahead.config.machine import Endpoint
from turnahead.errors import BadInput
from turnahead.models.http.response import HttpResponse
from turnahead.models.http.wire import Body


class TransientError(Exception):
    """A failure that a retry may not meet. Its message holds no text of the request or the response."""

    def __init__(self, cause: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.status, self.retry_after = status, retry_after


class Transport(Protocol):
    async def send(self, path: str, body: Body | None) -> HttpResponse:
        """POST `body` to `path` under the endpoint's address, or GET without one."""


def create_connector(socket_path: Path | None) -> aiohttp.BaseConnector:
    if socket_path:
        return aiohttp.UnixConnector(str(socket_path), limit=0, keepalive_timeout=4)
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=4)


def read_api_key(role: str, endpoint: Endpoint) -> str | None:
    if not endpoint.key_env:
        return None
    if api_key := os.environ.get(endpoint.key_env, "").strip():
        return api_key
    raise BadInput(f"the variable named by machine.endpoints.{role}.key_env is not set")


class HttpTransport:
    """It follows no redirect, and aiohttp reads no proxy from the environment."""

    def __init__(self, endpoint: Endpoint, timeout: float, api_key: str | None, socket_path: Path | None) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        # Not the session's headers, which aiohttp would also send to a proxy.
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._session = aiohttp.ClientSession(
            connector=create_connector(socket_path), timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=10)
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, path: str, body: Body | None) -> HttpResponse:
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        url, proxy = f"{self._endpoint.url}/{path}", self._endpoint.proxy
        try:
            async with self._session.request(
                method, url, data=data, headers=self._headers, proxy=proxy, allow_redirects=False
            ) as response:
                retry_after = response.headers.get("Retry-After", "")
                return HttpResponse.from_content(response.status, await response.read(), retry_after, data or b"")
        except TimeoutError:
            raise TransientError(f"no answer in time (machine.timeout is {self._timeout:g} s)") from None
        except aiohttp.ClientError as error:
            raise TransientError(f"the connection failed ({type(error).__name__})") from None
