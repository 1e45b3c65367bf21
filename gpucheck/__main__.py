"""`nox -s gpu`: run each step of the check, and write its memory, speed and implementation as JSON."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer

from gpucheck.checkpoints import SCALES, list_tensors
from gpucheck.steps import STEPS
from turnahead.api.options import select_largest_profile
from turnahead.cli.exits import run_command
from turnahead.errors import BadInput
from turnahead.system import host, processes, toolchain
from turnahead.system.gpus import join_uuids, read_inventory
from turnahead.system.log import get_logger
from turnahead.system.terminal import format_duration

logger = get_logger(__name__)

app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def check_gpus(
    out: Annotated[Path, Option(metavar="DIR", help="For gpu.json and the logs.")] = Path("runs/gpu"),
    size: Annotated[str | None, Option(help="paper, small or miniature. Default: the largest that fits.")] = None,
    step: Annotated[list[str] | None, Option(help=f"Only this step; may be repeated: {', '.join(STEPS)}.")] = None,
) -> None:
    """Check this host on random weights of the real sizes. No figure says anything of the paper's results."""
    if unknown := [name for name in (*(step or ()), size) if name and name not in (*STEPS, *SCALES)]:
        raise BadInput(f"no step or size {unknown[0]!r}: see --help")
    started_at, inventory = time.monotonic(), read_inventory()
    profile, reason = select_largest_profile()
    size = size or (profile if profile in SCALES else "miniature")
    if inventory.usable:
        toolchain.check_driver_release(inventory.usable)
        toolchain.raise_problems(toolchain.check_compiler() + toolchain.check_torch_build())
        toolchain.enable_cuda_13(inventory.usable)
    os.environ |= {"CUDA_VISIBLE_DEVICES": join_uuids(inventory.usable), "HF_HUB_OFFLINE": "1"}
    out.mkdir(parents=True, exist_ok=True)
    checkpoint_bytes = sum(tensor.nbytes for tensor in list_tensors(SCALES[size].defender)[1].values())
    host.require_disk(out, checkpoint_bytes / host.GIB + 2, "the random checkpoints")
    where = "on the GPU" if inventory.usable else "on the CPU, so it says nothing of any GPU"
    subject = f"The check ran {where}, with {SCALES[size].description}"
    report: dict[str, Any] = {
        "summary": f"{subject}.",
        "size": size,
        "default_profile": f"{profile}: {reason}",
        "gpus": [asdict(gpu) for gpu in inventory.usable],
        "excluded_gpus": inventory.excluded,
        "packages": {name: metadata.version(name) for name in ("torch", "transformers", "trl", "peft")},
        "steps": {},
    }
    with tempfile.TemporaryDirectory(dir=out) as work_directory:
        for name in STEPS:
            if not step or name in (*step, "checkpoints"):
                report["steps"][name] = _run_step(name, size, Path(work_directory).absolute(), out)
                logger.info(f"{name}: {json.dumps(report['steps'][name])}")
                (out / "gpu.json").write_text(json.dumps(report, indent=1) + "\n")
    failed = [name for name, figures in report["steps"].items() if "error" in figures]
    outcome = f"These steps failed: {', '.join(failed)}" if failed else "Every step passed"
    print(f"{subject}. {outcome}, in {format_duration(time.monotonic() - started_at)}. Figures: {out / 'gpu.json'}")
    raise Exit(1 if failed else 0)


def _run_step(name: str, size: str, work_directory: Path, output_directory: Path) -> dict[str, Any]:
    """A process of its own frees the GPU afterwards, and a CUDA error ends only that step."""
    started_at, log = time.monotonic(), output_directory / f"{name}.log"
    command = [sys.executable, "-m", "gpucheck.steps", name, size, str(work_directory)]
    with log.open("w") as output:
        with processes.run_process(command, {}, output, subprocess.STDOUT) as process:
            has_failed = process.wait() != 0
        for training_log in work_directory.rglob("output.log"):  # The work directory is about to be deleted.
            with training_log.open() as lines:
                shutil.copyfileobj(lines, output)
            training_log.unlink()
    result = work_directory / f"{name}.json"
    figures = {"error": processes.diagnose_log(log)} if has_failed else json.loads(result.read_text())
    return {**figures, "seconds": round(time.monotonic() - started_at)}


if __name__ == "__main__":
    run_command(app)
