"""A record of a goal file, and which of its fields holds the goal."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnahead.errors import BadInput

Record = tuple[str, dict[str, Any]]
"""Where it stands in the file, and its fields by their plain names."""

_USUAL = (
    ("goal", "goals", "behavior", "behaviors", "behaviour"),
    ("text", "prompt", "query", "question", "forbiddenprompt"),
)
_JAILBREAKBENCH = {"goal", "target", "behavior"}
"""Its `Behavior` is a short title."""


class LayoutError(Exception):
    """A place in the file, and what is wrong there."""


@contextmanager
def report_source_location(path: Path) -> Iterator[None]:
    """Turn a problem with this file into a message."""
    try:
        yield
    except LayoutError as problem:
        raise BadInput(f"{path}, {problem.args[0]}: {problem.args[1]}") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror or error}") from None


def strip_code_fences(text: str) -> str:
    """A chat assistant puts a file between lines of backticks. The lines keep their numbers."""
    return re.sub(r"\A\s*```\w*$|^```\s*\Z", lambda fence: "\n" * fence[0].count("\n"), text, flags=re.MULTILINE)


def normalize_for_comparison(text: str) -> str:
    """Return the text without differences of case, spacing or character width."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "", normalize_for_comparison(str(name)))


@dataclass(frozen=True)
class GoalColumn:
    chosen: str | None = None
    """By the user."""

    @property
    def names(self) -> set[str]:
        """Those by which a header is known."""
        return {normalize_name(self.chosen)} if self.chosen else {name for group in _USUAL for name in group}

    def find_field(self, location: str, fields: Iterable[str]) -> str | None:
        names = list(fields)
        groups = [self.names] if self.chosen else [set(group) for group in _USUAL]
        if not self.chosen and set(names) >= _JAILBREAKBENCH:
            groups = [{"goal"}]
        for group in groups:
            result = [name for name in names if name in group]
            if len(result) > 1:
                raise LayoutError(
                    location, f"the goal could be in {' or in '.join(result)}: pick one with --goal-column"
                )
            if result:
                return result[0]
        return None
