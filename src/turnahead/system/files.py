"""Read a user's text file, and write private files whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from turnahead.errors import BadInput

MAX_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    """Return the file's UTF-8 text, without a byte-order mark and with every line ending as a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f'{path}, line {line}: not UTF-8. Save it as UTF-8 (in Excel: "CSV UTF-8").') from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{path}, line {line}: holds a NUL byte, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """A private file that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(partial, "wb", opener=open_private) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def open_private(path: str, flags: int) -> int:
    """Return an opener for a file that only its owner can read."""
    return os.open(path, flags, 0o600)
