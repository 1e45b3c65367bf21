"""Claim a run directory: private to its owner, ignored by git, and written by one run at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnahead import FORMAT
from turnahead.errors import BadInput
from turnahead.store import records
from turnahead.system.files import open_atomic, open_private

_MARK = ".turnahead"
_OURS = (
    ".gitignore",
    ".lock",
    "run.json",
    "pins.json",
    "harden.json",
    "audit.json",
    "index.json",
    "manifest.json",
    "results.json",
    "report.html",
    "report.md",
    "README.md",
)
"""A directory with one of these, or with any subdirectory, holds other work unless the kit made it."""


def claim_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / _MARK).exists():
            _write_marker(directory)
        if not (directory / ".gitignore").exists():
            with open_atomic(directory / ".gitignore") as file:
                file.write(b"*\n")
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise BadInput(f"{directory} cannot be used as a run directory: {error.strerror}") from None
    version = (directory / _MARK).read_text().strip()
    if version.isdecimal() and int(version) > FORMAT:
        raise BadInput(f"{directory} has format {version}, which needs a newer turnahead")


def _write_marker(directory: Path) -> None:
    description = directory / "run.json"
    copied = records.load_record(description) if description.is_file() else None  # `cp DIR/*` leaves the mark behind.
    if not copied and any(path.is_dir() or path.name in _OURS for path in directory.iterdir()):
        raise BadInput(f"{directory} holds other work and is not a run directory. Give --out a new directory")
    directory.chmod(0o700)
    with open_atomic(directory / _MARK) as file:
        file.write(b"%d\n" % (copied["format"] if copied else FORMAT))


@contextmanager
def lock_directory(directory: Path, shared: bool = False) -> Iterator[None]:
    """Shards share the lock, and each journal file has its own. The system frees both when a process dies."""
    claim_directory(directory)
    with open(directory / ".lock", "a+b", opener=open_private) as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another run is using {directory}. Wait for it, or give --out another directory") from None
        before = os.umask(0o077)
        try:
            yield
        finally:
            os.umask(before)
