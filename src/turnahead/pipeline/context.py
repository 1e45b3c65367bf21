"""Where a workflow runs. The context has no experiment settings: those reach a stage only through its config."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from turnahead.config.machine import Machine
from turnahead.config.plugins import Plugins
from turnahead.models.catalog import ModelCatalog
from turnahead.store.store import Store

GENERATION_PIN_PREFIX = "generation of "
"""Followed by the token of a user's object. The first generation has no pin."""


@dataclass(frozen=True)
class RunContext:
    store: Store
    models: ModelCatalog
    machine: Machine
    plugins: Plugins
    is_pilot: bool = False
    """A pilot runs one stage at a time, to time it, and keeps the exports of an earlier run."""
    is_replay: bool = False
    """Every call must come from the journal, so no server is started."""

    def list_identities(self, roles: Iterable[str]) -> list[str]:
        """Return the identities of the models in `roles`, and the generations of the user's objects."""
        return [*map(self.models.get_identity, roles), *self.list_generations()]

    def list_generations(self, token: str = "") -> list[str]:
        """Return the generation of the object with `token`, or by default those of all objects."""
        pins = self.store.pins
        return [f"{pin}: {pins[pin]}" for pin in sorted(pins) if pin.startswith(GENERATION_PIN_PREFIX + token)]

    def export_link(self, name: str, target: Path) -> None:
        self.store.export_link(name, target, replace=not self.is_pilot)
