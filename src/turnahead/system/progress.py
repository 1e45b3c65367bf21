"""Progress bars with the time that is left, or periodic log messages where the output is no terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from turnahead.system.log import get_logger
from turnahead.system.terminal import LOG_EVERY, console, format_duration

logger = get_logger(__name__)


class RateEstimator:
    """The time that is left, by the pace of the later half of the work so far.

    The earlier half holds what would mislead: calls that were replayed at once, and a server's warming up.
    """

    MIN_SECONDS = 20
    MIN_SAMPLES = 5
    MIN_SHARE = 0.02

    def __init__(self, total: int) -> None:
        self._total = total
        self._samples: list[tuple[float, int]] = []

    def add_sample(self, seconds: float, done: int) -> None:
        """`seconds` is a clock that stands still while a model loads."""
        if not self._samples or seconds - self._samples[-1][0] >= 1:
            self._samples.append((seconds, done))

    def estimate_remaining_seconds(self) -> float | None:
        """Return None until there are enough samples."""
        if len(self._samples) < self.MIN_SAMPLES:
            return None
        started, _ = self._samples[0]
        then, done_then = self._samples[len(self._samples) // 2]
        now, done = self._samples[-1]
        left, gained = self._total - done, done - done_then
        if now - started < self.MIN_SECONDS or gained <= self.MIN_SHARE * left:
            return None
        return left * (now - then) / gained


_BARS = Progress(
    TextColumn("{task.fields[label]:<14}"),
    BarColumn(),
    TaskProgressColumn(),
    TextColumn("{task.description}"),
    console=console,
    transient=True,
)
"""Stages that run side by side each have a bar here."""


@contextmanager
def _show_bar(label: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    task = _BARS.add_task("", total=total, completed=done, label=label)
    _BARS.start()
    try:
        yield lambda completed, text: _BARS.update(task, completed=completed, description=text)
    finally:
        _BARS.remove_task(task)
        if not _BARS.tasks:
            _BARS.stop()


@contextmanager
def _log_lines(label: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    logged = time.monotonic()

    def show_progress(completed: int, text: str) -> None:
        nonlocal logged
        if time.monotonic() - logged > LOG_EVERY:
            logged = time.monotonic()
            logger.info(f"{label}: {completed / total:.0%}" + (f", {text}" if text else ""))

    yield show_progress


@contextmanager
def track_progress(
    label: str,
    total: int,
    done: int = 0,
    loading_seconds: Callable[[], float] = lambda: 0.0,
    describe_delay: Callable[[], str] = lambda: "",
) -> Iterator[Callable[[int], None]]:
    """A bar with the time left, or a line now and then where the output is a log. Yields `advance`.

    While `describe_delay` names a reason why the pace says nothing of the time left, that is shown in its place.
    """
    pace = RateEstimator(total)
    with (_show_bar if console.is_terminal else _log_lines)(label, total, done) as show:

        def advance_progress(amount: int) -> None:
            nonlocal done
            done += amount
            pace.add_sample(time.monotonic() - loading_seconds(), done)
            left = pace.estimate_remaining_seconds()
            show(
                done,
                describe_delay()
                or ("" if left is None or done == total else f"about {format_duration(left)} of work left"),
            )

        yield advance_progress
