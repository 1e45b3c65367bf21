"""Turn whatever ends a command into a message and an exit status."""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from turnahead.concurrency import raise_interrupt
from turnahead.errors import AGAIN, StageFailed, TurnaheadError, translate_host_error
from turnahead.system.state import raise_file_limit


def run_command(command: Callable[[], object]) -> NoReturn:
    for sign in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if sign != signal.SIGHUP or signal.getsignal(sign) != signal.SIG_IGN:  # Leave nohup in force.
            signal.signal(sign, _handle_stop_signal)
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1")
    raise_file_limit()
    # uv compiles no bytecode, so the first import of `multiprocess` would print this.
    warnings.filterwarnings("ignore", "'return' in a 'finally' block", SyntaxWarning)
    try:
        command()
    except SystemExit as stop:
        if stop.code != 130:  # typer's status for Ctrl-C.
            raise
        _exit_with_error(StageFailed(f"stopped. {AGAIN}"))
    except KeyboardInterrupt:
        _exit_with_error(StageFailed(f"stopped. {AGAIN}"))
    except TurnaheadError as error:
        _exit_with_error(error)
    except Exception as error:
        _exit_with_error(translate_host_error(error) or _wrap_unexpected_error(error))
    sys.exit(0)


def _handle_stop_signal(*_: object) -> None:
    """Any stop takes the path of Ctrl-C. A second signal must not cut short the ending of servers and containers."""
    for sign in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(sign, lambda *_: None)
    raise_interrupt()


def _wrap_unexpected_error(error: Exception) -> StageFailed:
    if os.environ.get("TURNAHEAD_DEBUG"):
        raise error
    frames = "".join(traceback.format_tb(error.__traceback__)[-6:])
    return StageFailed(
        f"unexpected {type(error).__name__} at\n{frames}Its text is withheld, since it may quote a transcript: "
        "set TURNAHEAD_DEBUG=1 to see it"
    )


def _exit_with_error(error: TurnaheadError) -> NoReturn:
    # Python drops its handlers as it shuts down, and a late signal would then replace the status.
    for sign in (signal.SIGINT, signal.SIGTERM):
        signal.signal(sign, signal.SIG_IGN)
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.status)
