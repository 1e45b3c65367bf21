"""`view` and `tree`: a run's conversations as private pages."""

from pathlib import Path

from turnahead.api.options import FileName
from turnahead.api.run_results import load
from turnahead.errors import BadInput
from turnahead.reporting.viewer.rendering import write_script
from turnahead.reporting.viewer.site import ViewerSite
from turnahead.reporting.viewer.tree import write_tree_page
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import read_stored_run


def view(directory: FileName) -> Path:
    """Write the pages into the directory's `private`, and give the path of their index."""
    run = read_stored_run(RunDefinition.open(Path(directory)))
    results = load(directory) if run.store.results.exists() else None
    return ViewerSite(run, results, results.verdict if results else None).write_pages()


def write_tree(directory: Path, goal: str) -> Path:
    """`goal` is a training goal's id, or its number."""
    run = read_stored_run(RunDefinition.open(Path(directory)))
    goals = run.suite.inputs.train
    numbers = {str(number): number for number in range(1, len(goals) + 1)}
    numbers |= {each.id: number for number, each in enumerate(goals, 1)}
    if goal not in numbers:
        raise BadInput(f"no such training goal: give its id, or a number from 1 to {len(goals)}")
    stored = next(run.read_trees(numbers[goal]), None)
    if stored is None:
        raise BadInput("this run has built no tree for that goal")
    page = run.store.directory / "private" / f"tree-{stored.number}.html"
    write_tree_page(stored, run, page, has_index=page.with_name("index.html").exists())
    write_script(page.parent)
    return page
