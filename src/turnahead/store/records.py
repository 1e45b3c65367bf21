"""JSON lines that carry their own checksum, so that a torn or changed one is never taken for a result."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from turnahead.digests import digest_file
from turnahead.system.files import open_atomic

CHECKSUM_FILE = "seal.json"
"""In a directory that is whole: the digest of each of its files."""
_OPENING, _MIDDLE, _CLOSING = b'{"sha256":"', b'","value":', b"}\n"
_CHECKSUM = slice(len(_OPENING), len(_OPENING) + 32)
_VALUE = slice(_CHECKSUM.stop + len(_MIDDLE), -len(_CLOSING))


def encode_record(value: Any) -> bytes:
    return _format_line(orjson.dumps(value))


def is_intact(line: bytes) -> bool:
    return line == _format_line(line[_VALUE])


def get_line_checksum(line: bytes) -> str:
    return line[_CHECKSUM].decode()


def decode_record(line: bytes) -> Any:
    """Return the value, or None if the line is not as it was written."""
    return orjson.loads(line[_VALUE]) if is_intact(line) else None


def _format_line(value: bytes) -> bytes:
    return b"".join([_OPENING, hashlib.sha256(value).hexdigest()[:32].encode(), _MIDDLE, value, _CLOSING])


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes; none if there is no such file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def load_record(path: Path) -> Any:
    return decode_record(read_bytes(path))


def save_record(path: Path, value: Any) -> None:
    with open_atomic(path) as file:
        file.write(encode_record(value))


def write_checksums(directory: Path, names: Iterable[str] | None = None) -> dict[str, str]:
    """Mark a directory as whole, with these files or with all that it has. Returns the digest of each."""
    if names is None:
        names = [path.name for path in directory.iterdir() if path.is_file() and path.name[0] != "."]
    listing = {name: digest_file(directory / name) for name in names if name != CHECKSUM_FILE}
    save_record(directory / CHECKSUM_FILE, listing)
    return listing


def copy_files(files: list[Path], directory: Path) -> dict[str, str]:
    """Copy files into a directory, and mark it as whole with them."""
    for source in files:
        with source.open("rb") as reading, open_atomic(directory / source.name) as writing:
            shutil.copyfileobj(reading, writing)
    return write_checksums(directory, [file.name for file in files])


def read_checksums(directory: Path, verify: bool = True) -> dict[str, str] | None:
    """Return the digest of each file, or None if the directory was never finished or one of them has changed since."""
    listing: dict[str, str] | None = load_record(directory / CHECKSUM_FILE)
    if listing and verify:
        for name, digest in listing.items():
            if not (directory / name).is_file() or digest_file(directory / name) != digest:
                return None
    return listing or None
