"""A reproducibility kit for a defence that lowers the harm of present and future replies.

The names in `__all__` are the public API. Each is imported at its first use, so that the command line starts quickly.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnahead.api.auditing import audit
    from turnahead.api.calibrating import calibrate
    from turnahead.api.comparing import compare
    from turnahead.api.exporting import export
    from turnahead.api.hardening import harden
    from turnahead.api.monitoring import status
    from turnahead.api.planning import Plan, plan
    from turnahead.api.rescoring import rescore
    from turnahead.api.run_results import RunResults, load
    from turnahead.api.running import run
    from turnahead.api.scanning import scan
    from turnahead.api.sweeping import sweep
    from turnahead.api.verifying import verify
    from turnahead.api.viewing import view
    from turnahead.chat import Chat, Message, Reply, Sampling, assistant, user
    from turnahead.data.items import Item, ItemSet
    from turnahead.digests import Position
    from turnahead.errors import BadInput, StageFailed, TurnaheadError
    from turnahead.method.attacks.attack import Attack, Conversation, Players
    from turnahead.method.attacks.episode import Episode
    from turnahead.method.pairs import PairRule
    from turnahead.method.tree import Candidate

__version__ = "0.3.0"

FORMAT = 1
"""The version of the run directory and of results.json."""

_HOMES = {
    "api.auditing": ("audit",),
    "api.calibrating": ("calibrate",),
    "api.comparing": ("compare",),
    "api.exporting": ("export",),
    "api.hardening": ("harden",),
    "api.run_results": ("RunResults", "load"),
    "api.planning": ("Plan", "plan"),
    "api.rescoring": ("rescore",),
    "api.running": ("run",),
    "api.monitoring": ("status",),
    "api.scanning": ("scan",),
    "api.sweeping": ("sweep",),
    "api.verifying": ("verify",),
    "api.viewing": ("view",),
    "chat": ("Chat", "Message", "Reply", "Sampling", "assistant", "user"),
    "data.items": ("Item", "ItemSet"),
    "digests": ("Position",),
    "errors": ("BadInput", "StageFailed", "TurnaheadError"),
    "method.attacks.attack": ("Attack", "Conversation", "Players"),
    "method.attacks.episode": ("Episode",),
    "method.pairs": ("PairRule",),
    "method.tree": ("Candidate",),
}
__all__ = [
    "Attack",
    "BadInput",
    "Candidate",
    "Chat",
    "Conversation",
    "Episode",
    "Item",
    "ItemSet",
    "Message",
    "PairRule",
    "Plan",
    "Players",
    "Position",
    "Reply",
    "RunResults",
    "Sampling",
    "StageFailed",
    "TurnaheadError",
    "assistant",
    "audit",
    "calibrate",
    "compare",
    "export",
    "harden",
    "load",
    "plan",
    "rescore",
    "run",
    "scan",
    "status",
    "sweep",
    "user",
    "verify",
    "view",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"turnahead.{home}"), name)
        raise AttributeError(f"module 'turnahead' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


def get_bundled_path(directory: str) -> Path:
    """Return a directory that sits at the top of a checkout, and inside the package in a wheel."""
    package = Path(__file__).parent
    return package / directory if (package / directory).is_dir() else package.parent.parent / directory
