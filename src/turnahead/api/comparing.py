"""`compare`: runs side by side."""

from pathlib import Path

from turnahead.api.options import FileName
from turnahead.api.run_results import load
from turnahead.api.sweeping import list_point_directories
from turnahead.checks.validity import format_names, list_inconsistencies
from turnahead.errors import BadInput
from turnahead.reporting.comparison import Comparison, compare_results
from turnahead.reporting.grid import SUFFIXES
from turnahead.results.schema import Results, digest_goal
from turnahead.store import migrations


def compare(*runs: FileName, out: FileName | None = None) -> Comparison:
    """Compare run directories or results.json files. A single directory is compared with its archived results.

    With `out`, compare.csv, compare.tex and compare.html are written into that directory.
    """
    paths = [path for run in runs for path in list_point_directories(run) or [Path(run)]]
    for path in (Path(out, f"compare{suffix}") for suffix in SUFFIXES) if out else ():
        if path.exists():
            raise BadInput(f"{path} exists, and compare replaces nothing. Give --out another directory")
    if len(paths) == 1:
        earlier = sorted(paths[0].glob("earlier/*/results.json"), key=_get_archive_sort_key)
        paths = [*(path.parent for path in earlier), *paths]
    if len(paths) < 2:
        raise BadInput("compare needs two runs, or one directory that holds earlier results")
    result: dict[str, Results] = {}
    for path in paths:
        result[f"{path} (again)" if str(path) in result else str(path)] = _load_with_goals(path)
    comparison = compare_results(result)
    if out:
        comparison.grid.write_files(Path(out, "compare"))
    return comparison


def _get_archive_sort_key(path: Path) -> tuple[str, int, str]:
    time, _, number = path.parent.name.rpartition("-")
    return time, len(number), number


def _load_with_goals(path: Path) -> Results:
    results = load(path)
    if edited := list_inconsistencies(results):
        raise BadInput(f"{path}: the records and the summaries disagree: {format_names(edited)}. Run its command again")
    results.goals = results.goals or list(map(digest_goal, migrations.read_test_goals(results.folder)))
    return results
