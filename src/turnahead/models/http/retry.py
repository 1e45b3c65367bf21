"""The one loop that repeats a request: with exponential backoff after a failure, and at once after throttling."""

import asyncio
import random
from collections.abc import Callable

from turnahead.config.machine import Machine
from turnahead.models.http.response import HttpResponse
from turnahead.models.http.throttling import ThrottledError
from turnahead.models.http.transport import TransientError, Transport
from turnahead.models.http.wire import Body

_MAX_DELAY_SECONDS = 60
_FIRST_CONTACT_RETRIES = 3
"""A server that has never responded is more likely a wrong address than a restart."""


class RetriesExhaustedError(Exception):
    def __init__(self, last_error: TransientError, attempt_count: int) -> None:
        super().__init__(f"failed {attempt_count} times in a row: {last_error}")
        self.status = last_error.status


def check_status(answer: HttpResponse) -> None:
    """Raise TransientError for a timeout or a server error, unless it is about the request's length or text."""
    if (answer.status == 408 or answer.status >= 500) and not (answer.is_overflow or answer.is_filtered):
        raise TransientError(answer.cause, answer.status, answer.retry_after)


class RetryingTransport:
    def __init__(
        self, inner: Transport, machine: Machine, check_alive: Callable[[], None], report: Callable[[str], None]
    ) -> None:
        """`check_alive` is called after each failure, and raises if a retry is futile. `report` takes a message."""
        self._inner, self._machine = inner, machine
        self._check_alive, self._report = check_alive, report
        self._has_responded = False

    async def send(
        self,
        path: str,
        body: Body | None,
        check: Callable[[HttpResponse], None] = check_status,
        retries: int | None = None,
    ) -> HttpResponse:
        """`check` raises TransientError for a response that is to be retried."""
        retries = self._machine.retries if retries is None else retries
        failure_count = 0
        while True:
            try:
                answer = await self._inner.send(path, body)
                check(answer)
            except ThrottledError:
                self._report("its rate limit is reached, so requests are sent more slowly")
            except TransientError as error:
                self._check_alive()
                failure_count += 1
                if failure_count > (retries if self._has_responded else min(retries, _FIRST_CONTACT_RETRIES)):
                    raise RetriesExhaustedError(error, failure_count) from None
                self._report(f"{error}. Trying again ({failure_count} of {retries})")
                backoff = self._machine.backoff * 2 ** (failure_count - 1) * random.uniform(0.5, 1)
                await asyncio.sleep(min(_MAX_DELAY_SECONDS, max(backoff, error.retry_after)))
            else:
                self._has_responded = True
                return answer
