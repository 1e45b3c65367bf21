"""What each process in a run directory is doing, for `status`. A process holds a file lock while it lives."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from turnahead.store import records
from turnahead.system.files import open_private
from turnahead.system.log import describe_error

_HEARTBEAT_SECONDS = 20
_STALE_SECONDS = 90
"""A file system may keep locks within one host, so a process on another host is known by its heartbeat."""


@dataclass
class Activity:
    host: str = field(default_factory=socket.gethostname)
    process_id: int = field(default_factory=os.getpid)
    started_at: float = field(default_factory=time.time)
    updated_at: float = 0
    stage: str = ""
    has_ended: bool = False
    error: str = ""


@contextmanager
def record_activity(run_directory: Path) -> Iterator[Callable[[str], None]]:
    """Yield the function that sets the current stage."""
    path, activity = run_directory / "activity" / f"{os.urandom(8).hex()}.json", Activity()
    has_stopped, saving = threading.Event(), threading.Lock()

    def save_activity(stage: str = "") -> None:
        with saving, suppress(OSError):  # A full disk is reported by the stage that meets it.
            activity.stage, activity.updated_at = stage or activity.stage, time.time()
            records.save_record(path, asdict(activity))

    def send_heartbeats() -> None:
        while not has_stopped.wait(_HEARTBEAT_SECONDS):
            save_activity()

    path.parent.mkdir(exist_ok=True)
    with open(path.with_suffix(".lock"), "wb", opener=open_private) as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        save_activity()
        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield save_activity
        except BaseException as error:
            activity.error = describe_error(error)
            raise
        finally:
            has_stopped.set()
            activity.has_ended = True
            save_activity()
            path.with_suffix(".lock").unlink(missing_ok=True)


def read_activities(run_directory: Path) -> list[Activity]:
    """Return them from the earliest start on. A process that died is returned as ended, with an error."""
    activities = []
    for path in run_directory.glob("activity/*.json"):
        is_locked = _is_locked(path.with_suffix(".lock"))  # First, since the process may end at any time.
        if fields := records.load_record(path):
            activity = Activity(**fields)
            has_heartbeat = activity.host != socket.gethostname() and time.time() - activity.updated_at < _STALE_SECONDS
            if not (activity.has_ended or is_locked or has_heartbeat):
                activity.has_ended, activity.error = (
                    True,
                    "the process was killed, perhaps for memory or by a time limit",
                )
            activities.append(activity)
    return sorted(activities, key=lambda activity: activity.started_at)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
