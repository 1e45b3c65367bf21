"""The stages of `paper` that call models, at their full size, on 1, 2, 4 and 8 mock H100s. All of it is simulated.

The baseline is the first release, taken from git, on the same mock servers.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from turnahead.config import profiles
from turnahead.data.sources import PINNED, TASKS
from turnahead.models.vllm.rates import PUBLISHED, TYPICAL_ITEM, TYPICAL_TOKENS

CHECKOUT = Path(__file__).parent.parent
BASELINE = "538943e"
GPU_COUNTS = (1, 2, 4, 8)


def create_job(gpu_count: int, share: float = 1.0) -> dict[str, Any]:
    """Return a job with `share` of the goals and items."""
    experiment = profiles.load_profile("paper").experiment
    items = {"questions": sum(TASKS[name].rows for name in experiment.helpfulness.tasks)}
    items |= {name: PINNED[name].rows for name in experiment.refusal.sets}
    return {
        "gpu_count": gpu_count,
        "mib": 81_559,
        "goals": [round(share * PINNED[name].rows) for name in (experiment.goals.train, experiment.goals.test)],
        "items": {name: round(share * count) for name, count in items.items()},
        "similarity": experiment.models.similarity.name,
        "usual": {role: tokens.reply for role, tokens in (TYPICAL_TOKENS | {"item": TYPICAL_ITEM}).items()},
        "rates": {
            name: asdict(rates) | {"step_seconds": rates.step_seconds, "load_seconds": rates.load_seconds}
            for name, rates in PUBLISHED.items()
        },
    }


def check_out_baseline(into: Path) -> list[Path]:
    """Return the baseline's import path."""
    archive = subprocess.run(["git", "archive", BASELINE], cwd=CHECKOUT, capture_output=True, check=True).stdout
    (into / "baseline.tar").write_bytes(archive)
    shutil.unpack_archive(into / "baseline.tar", into)
    return [into / "src", CHECKOUT, into / "benchmarks"]


def run_simulation(import_path: list[Path], what: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "job.json").write_text(json.dumps(what))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, import_path)),
            "HF_HOME": temporary_directory,
        }
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        command = [sys.executable, "-m", "benchmarks.simulation.run", temporary_directory]
        done = subprocess.run(
            command, cwd=temporary_directory, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(Path(temporary_directory, "figures.json").read_text())


def compute_targets(actual: dict[int, Any], baseline: dict[int, Any]) -> dict[str, Any]:
    def sum_figure(run: dict[str, Any], figure: str) -> float:
        return run["trees"][figure] + run["evaluation"][figure]

    return {
        "busy share": {
            gpu_count: round(sum_figure(run, "busy hours") / sum_figure(run, "hours"), 3)
            for gpu_count, run in actual.items()
        },
        "speed-up over one GPU": {
            gpu_count: round(sum_figure(actual[1], "hours") / sum_figure(run, "hours"), 2)
            for gpu_count, run in actual.items()
        },
        "swaps on one GPU": sum_figure(actual[1], "swaps"),
        "evaluation, share of the baseline's time": {
            gpu_count: round(run["evaluation"]["hours"] / baseline[gpu_count]["evaluation"]["hours"], 3)
            for gpu_count, run in actual.items()
        },
        "all outcomes equal": all(
            run["outcomes"] == actual[1]["outcomes"] for run in (*actual.values(), *baseline.values())
        ),
    }


def run_benchmark() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(os.cpu_count()) as processes:
        import_paths = {"ours": [CHECKOUT / "src", CHECKOUT], "baseline": check_out_baseline(Path(temporary_directory))}
        # The mock replies depend on the prompts, so both releases get the baseline's.
        (prompt_directory := Path(temporary_directory, "baseline-prompts")).mkdir()
        for template in Path(temporary_directory, "src").glob("**/prompts/*.jinja"):
            shutil.copy(template, prompt_directory)
        jobs = [create_job(gpu_count) | {"prompts": str(prompt_directory)} for gpu_count in GPU_COUNTS]
        started = {name: processes.map(partial(run_simulation, path), jobs) for name, path in import_paths.items()}
        runs = {name: dict(zip(GPU_COUNTS, figures, strict=True)) for name, figures in started.items()}
    return {"simulated": True, **runs, **compute_targets(**runs)}
