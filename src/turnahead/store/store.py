"""A run directory: where each kind of record lives."""

import filecmp
import os
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from turnahead.store import records
from turnahead.store.usage_log import UsageLog
from turnahead.system.log import get_logger

logger = get_logger(__name__)


class Store:
    def __init__(self, directory: Path, verify: bool = True) -> None:
        """Without `verify`, stored results are trusted by their first line, which is quick enough for `plan`."""
        self.directory, self.verify = directory.absolute(), verify
        self.pins: dict[str, str] = records.load_record(self.directory / "pins.json") or {}
        """What each model's and data set's name stood for when this run first met it."""
        self.description = self.directory / "run.json"
        self.results = self.directory / "results.json"
        self.log_file = self.directory / "logs" / "run.log"
        self.index = self.directory / "index.json"
        """It names the files that results.json was made from."""
        self._earlier: Path | None = None

    def save_pins(self) -> None:
        records.save_record(self.directory / "pins.json", self.pins)

    def get_journal_path(self, stage: str, name: str) -> Path:
        return self.directory / "journal" / stage / f"{name}.jsonl"

    def get_log_directory(self, stage: str) -> Path:
        return self.directory / "logs" / stage

    def open_usage_log(self, stage_name: str = "") -> UsageLog:
        return UsageLog(self.directory / "usage", stage_name)

    def load_timing(self, stage: str) -> Any:
        return records.load_record(self.directory / "timings" / f"{stage}.json")

    def save_timing(self, stage: str, timing: dict[str, float]) -> None:
        records.save_record(self.directory / "timings" / f"{stage}.json", timing)

    def find_adapter(self, name: str) -> Path | None:
        """Return the adapter with this digest, or None if it is incomplete or modified."""
        directory = self.directory / "adapters" / name
        return directory if records.read_checksums(directory, self.verify) else None

    def store_adapter(self, name: str, files: list[Path]) -> Path:
        """Copy an adapter in. Whatever else its directory holds is the user's, and stays."""
        directory = self.directory / "adapters" / name
        records.copy_files(files, directory)
        return directory

    def export_link(self, name: str, target: Path, replace: bool = True) -> None:
        """Give the latest of a kind of result a lasting name under `export`."""
        path = self.directory / "export" / name
        if path.exists() and not replace:
            return
        if path.is_symlink():
            path.unlink()
        elif path.exists():  # A copy of the directory followed the link, or the user put something there.
            if _has_same_contents(path, target):
                return
            self.archive_paths(path)
        path.parent.mkdir(exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))

    def remove_exports(self) -> None:
        """Remove the links under `export`. What they point to stays stored."""
        for path in (self.directory / "export").glob("*"):
            if path.is_symlink() and path.resolve().is_relative_to(self.directory.resolve()):
                path.unlink()

    def archive_paths(self, *paths: Path) -> None:
        """Move what is in the way into a new directory under `earlier`. Nothing of an earlier run is overwritten."""
        present = [path for path in paths if path.exists()]
        if not present:
            return
        if self._earlier is None or any((self._earlier / path.name).exists() for path in present):
            self._earlier = self._create_archive_directory()
        for path in present:
            path.rename(self._earlier / path.name)
        logger.warning(f"the earlier {', '.join(path.name for path in present)} moved to {self._earlier}")

    def _create_archive_directory(self) -> Path:
        now = datetime.now(UTC).strftime("%Y-%m-%d-%H%M%S")
        candidates = (self.directory / "earlier" / f"{now}-{number}" for number in count(1))
        directory = next(candidate for candidate in candidates if not candidate.exists())
        directory.mkdir(parents=True)
        return directory


def _has_same_contents(path: Path, target: Path) -> bool:
    if not target.is_dir():
        return path.is_file() and filecmp.cmp(path, target, shallow=False)
    return all(_has_same_contents(path / file.name, file) for file in target.iterdir())
