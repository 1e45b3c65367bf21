"""`verify`: recompute a run's results from its journal with no model, and name each changed or missing file."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from turnahead import __version__
from turnahead.api.options import FileName
from turnahead.api.sweeping import list_point_directories
from turnahead.checks.validity import format_names
from turnahead.errors import BadInput, StageFailed
from turnahead.results.schema import Results, read_results
from turnahead.store import integrity
from turnahead.store.directory import lock_directory
from turnahead.store.journal import MissingCallError
from turnahead.store.store import Store
from turnahead.system import state
from turnahead.workflows.recomputation import recompute_results

_OF_THE_HOST = {"manifest", "usage", "durations", "notes"}
"""The parts of the results that the journal does not determine."""


@dataclass(frozen=True)
class Verification:
    """Print it for the text of `turnahead verify`."""

    problems: dict[str, str]
    """By file, relative to the directory: `changed` or `missing`, and any detail."""

    @property
    def status(self) -> int:
        return 1 if self.problems else 0

    def __repr__(self) -> str:
        if not self.problems:
            return "Verified: the journal gives these results, and no file is changed or missing."
        return "\n".join([*(f"{file}: {problem}" for file, problem in self.problems.items()), "Not verified."])


def verify(directory: FileName) -> Verification:
    """Verify a finished run, or each point of a sweep. No stored file is changed."""
    root = Path(directory).absolute()
    runs, problems = list_point_directories(root) or [root], dict[str, str]()
    for run in runs:
        store = Store(run)
        if not (store.description.exists() or store.index.exists()):
            raise BadInput(f"{run} is not a run directory")
        if not (store.results.exists() or (run / "manifest.json").exists()):
            raise BadInput(f"the run in {run} has not finished, so there are no results to verify")
        with state.restore_on_exit(), lock_directory(run, shared=True):
            for path, problem in _find_problems(store):
                problems[str(path.relative_to(root))] = problem
    return Verification(problems)


def _find_problems(store: Store) -> Iterator[tuple[Path, str]]:
    damaged = dict(integrity.find_damaged_files(store))
    yield from damaged.items()
    try:
        stored = read_results(store.results)
    except BadInput:
        yield store.results, "changed" if store.results.exists() else "missing"
        return
    if damaged.keys() & {store.description, store.directory / "pins.json"}:
        return
    with tempfile.TemporaryDirectory(dir=store.directory, prefix=".verify-") as temporary_directory:
        scratch = Path(temporary_directory)
        try:
            recomputed = recompute_results(store.directory, scratch)
        except MissingCallError as error:
            journal = store.directory / error.path.relative_to(scratch)
            yield journal, "changed: it lacks a call that the results need" if journal.exists() else "missing"
            return
        except StageFailed as error:
            if not damaged:  # Otherwise that is the cause.
                yield store.results, f"not recomputed: {error}"
            return
    if differing := _list_differing_parts(stored, recomputed):
        yield store.results, f"changed: the journal gives other values of {format_names(differing)}"


def _list_differing_parts(stored: Results, recomputed: Results) -> list[str]:
    if stored.manifest.get("turnahead") != __version__:  # Another release stores other details.
        values = {name: cell.value for name, cell in recomputed.get_cells().items()}
        return [name for name, cell in stored.get_cells().items() if values.get(name) != cell.value]
    first, second = (each.model_dump(mode="json", exclude=_OF_THE_HOST) for each in (stored, recomputed))
    return [part for part in first if first[part] != second[part]]
