"""The checksums of a finished run, and the files that no longer match them."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from turnahead.digests import digest_file
from turnahead.store import records
from turnahead.store.store import Store
from turnahead.store.units import get_details_path, read_summary

_REPORT_FILES = ("report.html", "report.md")
_CHECKSUM_FILE = "checksums.json"
"""By path, the size and the digest of each file that the results consist of or were made from."""
_SEALED_DIRECTORIES = ("adapters", "pairs", "models")


def save_checksums(store: Store) -> None:
    root = store.directory
    units = [root / path for paths in records.load_record(store.index).values() for path in paths.values()]
    paths = [
        store.results,
        root / "manifest.json",
        *units,
        *map(get_details_path, units),
        *root.glob("journal/*/*.jsonl"),
    ]
    checksums = {str(path.relative_to(root)): _compute_checksum(path) for path in paths if path.exists()}
    records.save_record(root / _CHECKSUM_FILE, checksums)
    update_report_checksums(root)


def update_report_checksums(directory: Path) -> None:
    if checksums := records.load_record(directory / _CHECKSUM_FILE):
        reports = {name: _compute_checksum(directory / name) for name in _REPORT_FILES}
        records.save_record(directory / _CHECKSUM_FILE, checksums | reports)


def _compute_checksum(path: Path, max_bytes: int = -1) -> list[int | str]:
    with path.open("rb") as file:
        contents = file.read(max_bytes)
    return [len(contents), hashlib.sha256(contents).hexdigest()]


def find_damaged_files(store: Store) -> Iterator[tuple[Path, str]]:
    """Yield each with `changed` or `missing`."""
    root = store.directory
    checksums = records.load_record(root / _CHECKSUM_FILE)
    if checksums is None and (root / _CHECKSUM_FILE).exists():
        yield root / _CHECKSUM_FILE, "changed"
    for name, checksum in (checksums or {}).items():
        # A rescoring, or another point of a sweep, appends to the journal.
        max_bytes = checksum[0] if name.startswith("journal/") else -1
        if not (root / name).is_file() or _compute_checksum(root / name, max_bytes) != checksum:
            yield root / name, _classify_damage(root / name)
    for path in (
        store.description,
        root / "pins.json",
        *root.glob("manifest.json"),
        *root.glob("train/*/trained.json"),
    ):
        if records.load_record(path) is None:
            yield path, _classify_damage(path)
    if store.index.exists() and records.load_record(store.index) is None:
        yield store.index, "changed"
    for stage, paths in (records.load_record(store.index) or {}).items():
        for path in (root / each for each in paths.values()):
            if (records.load_record(path) if stage == "preflight" else read_summary(path)) is None:
                yield path, _classify_damage(path)
    for path in (root / "journal").glob("*/*.jsonl"):
        # A line that a kill has torn lacks its closing braces, and the run has made that call again.
        if any(line.endswith(b'"}}\n') and not records.is_intact(line) for line in _read_lines(path)):
            yield path, "changed"
    for seal in (path for name in _SEALED_DIRECTORIES for path in (root / name).glob(f"*/{records.CHECKSUM_FILE}")):
        listing = records.load_record(seal)
        if listing is None:
            yield seal, "changed"
        for name, expected in (listing or {}).items():
            if not (path := seal.with_name(name)).is_file() or digest_file(path) != expected:
                yield path, _classify_damage(path)


def _read_lines(path: Path) -> list[bytes]:
    return records.read_bytes(path).splitlines(keepends=True)


def _classify_damage(path: Path) -> str:
    return "changed" if path.exists() else "missing"
