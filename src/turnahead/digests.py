"""Stable digests: the names of stored results and the source of every seed."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson


def digest(*parts: Any) -> str:
    """Return a digest of JSON values, dataclasses and settings."""
    data = orjson.dumps(parts, default=lambda settings: settings.key, option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(data).hexdigest()[:24]


def sample_rows(name: str, row_count: int, sample_size: int | None) -> list[int]:
    """Return sorted row indices, drawn with `name` as the seed. A larger sample contains every smaller one."""
    return sorted(sorted(range(row_count), key=lambda row: digest(name, row))[:sample_size])


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Position:
    """Where in an experiment a draw is made. Siblings get different seeds, and the order of calls changes none."""

    path: tuple[str | int, ...] = ()

    def at(self, *steps: str | int) -> Position:
        return Position((*self.path, *steps))

    @property
    def seed(self) -> int:
        # 31 bits: the widest seed that every OpenAI-style server accepts.
        return int(digest(*self.path)[:8], 16) >> 1
