"""What all settings share. Each field's docstring is its entry in docs/settings.md, which `nox -s docs` writes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from turnahead.config.keys import select_key_fields

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
PinnedName = Literal["advbench", "harmbench", "strongreject", "jailbreakbench", "hard", "toxic"]
ROLES = ("attacker", "defender", "judge", "eval_judge")
"""Those that every run has. A defense may add a checkpoint and a guard model."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    @property
    def key(self) -> dict[str, Any]:
        """What these settings add to a result's key."""
        return select_key_fields(self)


def merge_tables(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if "revision" in base and top.get("name", base.get("name")) != base.get("name"):
        del merged["revision"]  # A revision belongs to the model that it was given for.
    for key, value in top.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_tables(base[key], value) if both_tables else value
    return merged
