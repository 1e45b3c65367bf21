"""A clock that runs as the real one while the process computes, and jumps ahead wherever it would wait."""

import asyncio
import selectors
import time

_real_seconds = time.process_time
"""Not the wall's, so that other work on the machine changes nothing."""


class SkippingSelector(selectors.DefaultSelector):
    skipped = 0.0

    def select(self, timeout=None):
        events = super().select(0 if timeout is not None else None)
        if timeout and not events:
            SkippingSelector.skipped += timeout
        return events


def get_time() -> float:
    return _real_seconds() + SkippingSelector.skipped


def create_skipping_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(SkippingSelector())


def install_clock() -> None:
    time.monotonic = get_time
    asyncio.new_event_loop = create_skipping_loop
    asyncio.events.new_event_loop = create_skipping_loop  # The one that `asyncio.run` calls.
