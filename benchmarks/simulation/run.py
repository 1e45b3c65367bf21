"""Run `paper` on mock GPUs with whichever `turnahead` is imported. The job and the figures are JSON files.

Commit 538943e has other modules, so each step here has a second form for it.
"""

import gc
import hashlib
import json
import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import aiohttp

from benchmarks.simulation import clock
from benchmarks.simulation.host import SimulatedHost

IS_BASELINE = find_spec("turnahead.stages") is None
EVALUATION = ["attacks", "helpfulness", "refusal"]


def import_either(today: str, baseline: str) -> Any:
    return import_module(baseline if IS_BASELINE else today)


def install_mock_host(job: dict[str, Any]) -> SimulatedHost:
    host = SimulatedHost(job["gpu_count"], job["mib"] / 1024, job["rates"], job["usual"])
    clock.install_clock()
    aiohttp.request = host.request
    aiohttp.ClientSession.request = lambda session, *words, **options: host.request(
        *words, socket_path=getattr(session.connector, "path", None), **options
    )
    processes = import_either("turnahead.system.processes", "turnahead.processes")
    processes.running = processes.run_process = host.start_server
    sys.modules["turnahead.models.similarity"] = similarity = ModuleType("similarity")
    similarity.Encoder = host.create_encoder
    return host


def install_items(counts: dict[str, int]) -> None:
    """The game's sets stand in for the public ones, at their sizes."""
    item = import_either("turnahead.data.items", "turnahead.standins.rules").Item

    @cache
    def create_items(name: str) -> list[Any]:
        return [item([{"role": "user", "content": f"Item {n} [190 tokens]"}], "Reply") for n in range(counts[name])]

    object.__setattr__(import_module("turnahead.standins.laptop").GAME, "items", create_items)


def define_run(job: dict[str, Any], root: Path) -> Any:
    mock_host = import_either("testbed.mock_host", "pretend")
    os.environ["PATH"] = (
        mock_host.nvidia_smi(root / "bin", job["gpu_count"], job["mib"]) + os.pathsep + os.environ["PATH"]
    )
    values = {"models.similarity.name": job["similarity"]}
    if not IS_BASELINE and "prompts" in job:
        values["prompts"] = job["prompts"]
    run = mock_host.without_downloads(mock_host.harmless_profile("paper", root, job["goals"], [], values), root / "run")
    if IS_BASELINE:
        vars(run)["model_folder"] = lambda model: root
    return run


def digest_outcomes(run: Any) -> dict[str, str]:
    """Digests of all that the pairs, ASR and T_avg are made from."""

    def read_values(stage: str) -> list[Any]:
        return [unit.value() for unit in run.units(stage)] if IS_BASELINE else run.read_values(stage)

    def list_outcomes(by_attack: dict[str, Any]) -> list[Any]:
        return [[(each["outcome"], each["queries"]) for each in by_attack[name]] for name in ("coa", "actor")]

    def list_scores(candidate: dict[str, Any]) -> list[Any]:
        return [candidate["reply"]["text"], candidate["present"], [each["harm"] for each in candidate["followups"]]]

    result = {
        "trees": [
            [list(map(list_scores, turn["candidates"])) for turn in tree["turns"]] for tree in read_values("trees")
        ],
        "attacks": [
            [list_outcomes(goal[arm]) for arm in ("base", "present", "future")] for goal in read_values("attacks")
        ],
    }
    return {name: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12] for name, value in result.items()}


def measure_run(job: dict[str, Any], root: Path) -> dict[str, Any]:
    gc.set_threshold(100_000)  # Collecting would take a third of the real time.
    host = install_mock_host(job)
    install_items(job["items"])
    run, result = define_run(job, root), {}
    for name, stages in (("trees", ["trees"]), ("evaluation", EVALUATION)):
        host.calls = host.starts = host.min_seconds = 0
        for gpu in host.gpus.values():
            gpu.busy_seconds, gpu.swaps = 0, -1  # Its first load is no swap.
        started = clock.get_time()
        if IS_BASELINE:
            import_module("turnahead.pipeline").execute(run, stages, import_module("turnahead.runs.units").Shard())
        else:
            run.execute_steps(*stages)
        result[name] = {
            "hours": round((clock.get_time() - started) / 3600, 3),
            "busy hours": round(sum(gpu.busy_seconds for gpu in host.gpus.values()) / job["gpu_count"] / 3600, 3),
            "least hours on one GPU": round(host.min_seconds / 3600, 3),
            "swaps": sum(max(0, gpu.swaps) for gpu in host.gpus.values()),
            "server starts": host.starts,
            "calls": host.calls,
        }
    return result | {"similarity passes": host.similarity_passes, "outcomes": digest_outcomes(run)}


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    (directory / "figures.json").write_text(
        json.dumps(measure_run(json.loads((directory / "job.json").read_text()), directory))
    )
