"""`laptop` from start to end: its time and memory, the calls that its trees save, and how well `plan` foresees it."""

import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.commands import time_command
from turnahead import load


def run_benchmark() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        piloted, fresh = Path(directory, "piloted"), Path(directory, "fresh")

        def build_command(verb: str, out: Path) -> list[Any]:
            return [sys.executable, "-m", "turnahead", verb, "--profile", "laptop", "--out", out]

        pilot = time_command([*build_command("run", piloted), "--pilot", 16])
        # A new directory with the pilot's timings alone, so that the estimate and the run both cover the whole.
        time_command(build_command("prepare", fresh))
        shutil.copytree(piloted / "timings", fresh / "timings")
        plan = subprocess.run(build_command("plan", fresh), capture_output=True, text=True, check=True).stdout
        seconds, results = time_command(build_command("run", fresh)), load(fresh)
        size = sum(path.lstat().st_size for path in fresh.rglob("*") if path.is_file())
    return {
        "seconds": seconds,
        "peak GiB": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 2),
        "MiB on disk": round(size / 2**20),
        "pilot seconds": pilot,
        "plan": re.findall(r"^(?:Time|Disk): .*", plan, re.MULTILINE),
        "tree calls saved": round(results.literal_tree_calls / sum(results.calls["trees"].values()), 2),
        "ASR": {name: [attack.asr.value for attack in arm.attacks.values()] for name, arm in results.arms.items()},
        "check": results.verdict.outcome,
    }
