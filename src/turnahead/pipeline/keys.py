"""The one function that computes the cache key of a stage result."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import orjson

from turnahead.digests import digest


@dataclass(frozen=True)
class Keyed[T]:
    """An object that is not JSON, such as an attack or an item set, with a key for its contents."""

    value: T
    key: object


def compute_key(*parts: Any) -> str:
    """Return a digest of JSON values, dataclasses and objects that have a `key`. A `Path` raises TypeError.

    Dataclass fields enter by name. One declared with `compare=False` cannot change the result, and is omitted.
    """
    options = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
    return digest(orjson.Fragment(orjson.dumps(parts, default=_get_contents, option=options)))


def _get_contents(value: Any) -> Any:
    if hasattr(value, "key"):
        return value.key
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.compare}
    raise TypeError
