"""Run coroutines: side by side, and from code that is not a coroutine itself."""

import asyncio
import gc
import signal
import threading
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

_RARELY = (10_000, 10, 100)
"""Thresholds for the garbage collector. With Python's own, it keeps walking through all the calls in flight."""
_BLOCKED_SECONDS = 1.0
"""After a signal, the event loop may stay blocked this long before the blocking call itself is interrupted."""


def raise_interrupt(*_: object) -> None:
    """Signal handler: raise KeyboardInterrupt between two callbacks of the running loop, where no state is partial.

    A user's function or regular expression can block the loop. It is then interrupted by a timer signal.
    """
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise KeyboardInterrupt from None

    def interrupt_loop(*_: object) -> None:
        callback.cancel()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, alarm_handler)
        raise KeyboardInterrupt

    alarm_handler = signal.signal(signal.SIGALRM, interrupt_loop)
    callback = loop.call_soon_threadsafe(interrupt_loop)
    signal.setitimer(signal.ITIMER_REAL, _BLOCKED_SECONDS)


@contextmanager
def _handle_interrupts() -> Iterator[None]:
    """asyncio's own SIGINT handler only cancels the main task, which a blocked loop never notices."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def interrupt_once(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise_interrupt()

    signal.signal(signal.SIGINT, interrupt_once)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


async def gather_all[T](work: Iterable[Awaitable[T]]) -> list[T]:
    """Return all the results, in order. The first error cancels the rest and is raised as it is, not in a group."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


@contextmanager
def _raise_gc_thresholds() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*_RARELY)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@_raise_gc_thresholds()
def run_coroutine[T](work: Coroutine[Any, Any, T]) -> T:
    """Run `work` like `asyncio.run`, also where an event loop is already running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(work)
    # With a loop of its own, the runner leaves the thread's current loop as it is.
    with _handle_interrupts(), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work)


def _run_in_thread[T](work: Coroutine[Any, Any, T]) -> T:
    started: Future[asyncio.Task[Any] | None] = Future()

    async def run_task() -> T:
        started.set_result(asyncio.current_task())
        return await work

    with ThreadPoolExecutor(1) as thread:
        finished = thread.submit(asyncio.run, run_task())
        try:
            return finished.result()
        except KeyboardInterrupt:
            # Leaving the block waits until the work has stopped its servers and closed its files.
            if task := started.result():
                with suppress(RuntimeError):  # It may have ended just now.
                    task.get_loop().call_soon_threadsafe(task.cancel)
            raise
