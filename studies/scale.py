"""The paper profile at full size on one mock 80 GB GPU, against loopback servers with realistic lengths."""

import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from playwright.sync_api import expect, sync_playwright

from studies.common import ROOT, report_study
from testbed import mock_host
from turnahead.errors import StageFailed
from turnahead.method.pairs import count_usable
from turnahead.reporting.viewer.site import ViewerSite
from turnahead.results.stored_run import StoredRun
from turnahead.stages.pairs import BuildPairs
from turnahead.stages.report import WriteReport
from turnahead.store.units import read_summary, sum_counts

SERVER = ["--characters", "2000", "--leak", "0.1"]
"""About 500 tokens of reasoning and 500 of final text in a reply."""


def time_call(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return round(time.perf_counter() - started, 1)


def time_viewer(run: mock_host.MockRun) -> dict[str, float]:
    """Return the seconds to write the private pages, and for Chromium to open them. They are then deleted."""
    directory = run.definition.store.directory / "private"
    definition = run.definition
    index = run.build_workflow().get_stage(WriteReport).build_index(definition.context)
    stored = StoredRun(definition.profile, definition.suite, definition.store, index)
    result = {"write s": time_call(ViewerSite(stored, None, None).write_pages)}
    result["GiB"] = round(sum(path.stat().st_size for path in directory.rglob("*")) / 2**30, 2)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for kind in ("goal", "tree", "index"):
            largest = max(directory.glob(f"{kind}*.html"), key=lambda path: path.stat().st_size)
            result[f"open {kind} s"] = time_call(partial(page.goto, largest.as_uri()))
        page.fill("#search", "codeword")
        result["first search s"] = time_call(
            lambda: expect(page.locator("#count")).not_to_contain_text("searching", timeout=600_000)
        )
    shutil.rmtree(directory)
    return result


def measure_full_size(root: Path, share: float) -> dict[str, Any]:
    os.environ["PATH"] = mock_host.nvidia_smi(root / "bin", 1) + os.pathsep + os.environ["PATH"]
    profile = mock_host.harmless_profile("paper", root, (round(520 * share), round(200 * share)), SERVER, {})
    run = mock_host.without_downloads(profile, root / "run")

    def run_step(name: str) -> None:
        run.execute_steps(name)

    def run_until_new_call() -> None:
        with (
            patch("turnahead.models.http.client.HttpModel.chat", side_effect=StageFailed("a new call")),
            suppress(StageFailed),
        ):
            run_step("trees")

    result: dict[str, Any] = {"trees s": time_call(lambda: run_step("trees"))}
    result["resume of finished trees s"] = time_call(lambda: run_step("trees"))
    pairs, context = run.build_workflow().get_stage(BuildPairs), run.definition.context
    result["pairs s"] = time_call(lambda: pairs.run(context))
    result["pairs"] = {arm: count_usable(kinds) for arm, kinds in pairs.load(context).statistics.counts.items()}
    result["attacks s"] = time_call(lambda: run_step("attacks"))
    for name in ("trees", "attacks"):
        result[f"{name} calls"] = sum_counts(read_summary(unit.result).calls for unit in run.list_units(name)).total()
    result["view"] = time_viewer(run)
    result["disk GiB"] = round(
        sum(path.lstat().st_size for path in run.definition.store.directory.rglob("*")) / 2**30, 2
    )
    # As after a kill: a tenth of the goals were in flight, each with half of its calls in the journal.
    for unit in run.list_units("trees")[-max(1, round(52 * share)) :]:
        unit.result.unlink()
        os.truncate(unit.journal, unit.journal.stat().st_size // 2)
    result["first new call at nine tenths s"] = time_call(run_until_new_call)
    result["peak memory GiB"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)
    return result


if __name__ == "__main__":
    ROOT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        figures = measure_full_size(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 1.0)
    limits = {
        "peak memory GiB": 4 * 10**9 / 2**30,
        "resume of finished trees s": 10,
        "first new call at nine tenths s": 30,
    }
    report_study("scale", figures, all(figures[name] < limit for name, limit in limits.items()))
