"""The time during which at least one model was loading."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._users = 0
        self._since = 0.0
        self._before = 0.0

    @contextmanager
    def measure_interval(self) -> Iterator[None]:
        if not self._users:
            self._since = time.monotonic()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._before += time.monotonic() - self._since

    def get_seconds(self) -> float:
        return self._before + (time.monotonic() - self._since if self._users else 0)
