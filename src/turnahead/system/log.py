"""Messages go through the logger `turnahead`: to standard error, and during a run to its log file too.

No message may hold a goal, a query, a reply or a key.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from turnahead.errors import TurnaheadError
from turnahead.system.terminal import console

_ROOT = logging.getLogger("turnahead")


class _ConsoleHandler(logging.Handler):
    """It prints through rich, which keeps a message above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(f"note: {record.getMessage()}" if record.levelno == logging.WARNING else record.getMessage())


def get_logger(module_name: str) -> logging.Logger:
    """Unless the program has configured the logger `turnahead` itself, its messages are printed."""
    if not _ROOT.handlers:
        _ROOT.addHandler(_ConsoleHandler())
        _ROOT.setLevel(_ROOT.level or logging.INFO)
        _ROOT.propagate = False
    return _ROOT.getChild(module_name.removeprefix("turnahead."))


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append every message to `path`, and the error that ends the block. The caller prints that error itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
        _ROOT.addHandler(handler)
        try:
            yield
        except BaseException as error:
            handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": describe_error(error)}))
            raise
        finally:
            _ROOT.removeHandler(handler)


def describe_error(error: BaseException) -> str:
    """The text of an unexpected error may quote a transcript, so only its type is given."""
    if isinstance(error, KeyboardInterrupt):
        return "stopped by a signal"
    return str(error) if isinstance(error, TurnaheadError) else type(error).__name__


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Only warnings are logged within the block."""
    level = _ROOT.level
    _ROOT.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        _ROOT.setLevel(level)
