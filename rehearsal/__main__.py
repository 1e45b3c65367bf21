"""`nox -s rehearse`: take a shipped GPU profile through `reproduce`, and check what the servers and the trainer did."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from rehearsal import miniatures, stand_ins
from rehearsal.mock_device import define_mock_device
from testbed import mock_host
from testbed.doubles import serve_in_thread
from testbed.hub import Hub, build_user_environment
from turnahead.cli.exits import run_command
from turnahead.config import profiles
from turnahead.engine.loading import configure_torch
from turnahead.errors import BadInput, TurnaheadError
from turnahead.system import processes
from turnahead.system.gpus import list_gpus
from turnahead.system.terminal import format_duration

app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
INCONCLUSIVE = 3


class RehearsalFailed(TurnaheadError):
    status = 1


@app.command()
def rehearse(
    names: Annotated[list[str] | None, Option("--profile", help="paper or small. Default: both.")] = None,
    downloads_only: Annotated[bool, Option("--downloads-only", help="The half that needs no vLLM.")] = False,
    two_ranks: Annotated[bool, Option("--two-ranks", help="Mock GPUs on which `small` spans two.")] = False,
    runtime: Annotated[str, Option(help="native, or the container runtime of `reproduce`.")] = "native",
    out: Annotated[Path, Option(help="Each rehearsal gets a new directory in this one.")] = Path("runs/rehearsal"),
) -> None:
    """Rehearse the GPU profiles with miniature models. No figure of a rehearsal says anything of the paper."""
    if set(names or ()) - set(stand_ins.MOCK_GPUS):
        raise BadInput("--profile is paper or small")
    chosen = ["small"] if two_ranks else names or list(stand_ins.MOCK_GPUS)
    out.mkdir(parents=True, exist_ok=True)
    if len(chosen) > 1:
        options = ["--out", str(out), "--runtime", runtime, *(["--downloads-only"] if downloads_only else [])]
        # A server's start keeps one core busy. On real GPUs the profiles would compete for memory.
        with ThreadPoolExecutor(1 if list_gpus() else len(chosen)) as processes_at_once:
            statuses = list(processes_at_once.map(partial(_run_in_subprocess, options=options), chosen))
        raise Exit(max(map(abs, statuses)))
    configure_torch(threads=1)
    (name,), started = chosen, time.monotonic()
    version = "none" if downloads_only else _get_vllm_version()
    directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=out)).absolute()
    mock_gpus = stand_ins.TWO_RANK_GPUS if two_ranks else stand_ins.MOCK_GPUS[name]
    result = _rehearse_profile(name, directory, downloads_only, runtime, mock_gpus)
    seconds = time.monotonic() - started
    summary = json.dumps(
        {"profile": name, "vllm": version, "runtime": runtime, "seconds": round(seconds), **result}, indent=1
    )
    (directory / "rehearsal.json").write_text(summary + "\n")
    what = "The download half of the rehearsal" if downloads_only else f"With vLLM {version}, the rehearsal"
    print(f"{summary}\n{what} of {name} passed in {format_duration(seconds)}. The paper was not tested.")


def _run_in_subprocess(name: str, options: list[str]) -> int:
    command = [sys.executable, "-u", "-m", "rehearsal", "--profile", name, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            print(f"{name}| {line}", end="", flush=True)
    return process.returncode


def _get_vllm_version() -> str:
    program = shutil.which("vllm", path=processes.get_search_path())
    if program is None:
        raise BadInput("there is no vllm on the PATH. Install one (see docs/rehearsal.md), or give --downloads-only")
    answer = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"^\d+\.\d+\S*$", answer.stdout, re.MULTILINE)
    if answer.returncode or not version:
        raise BadInput(f"{program} does not start on this machine:\n{answer.stderr[-1000:]}")
    return version[0]


def _rehearse_profile(
    name: str, directory: Path, downloads_only: bool, runtime: str, mock_gpus: list[mock_host.GpuModel]
) -> dict[str, object]:
    profile, hub = profiles.load_profile(name), Hub()
    with tempfile.TemporaryDirectory(dir=directory) as published, serve_in_thread(hub) as url, ExitStack() as stack:
        address = url.removesuffix("/v1")
        miniatures.publish_models(hub, profile, Path(published), 0 if downloads_only else miniatures.STEPS)
        settings = stand_ins.SIZES | stand_ins.publish_data(hub, address, Path(published))
        environment = build_user_environment(address, directory / "cache")
        if downloads_only:
            environment["PATH"] = stand_ins.write_failing_vllm(directory / "no-vllm") + os.pathsep + environment["PATH"]
        if gpus := list_gpus():
            settings |= stand_ins.get_real_gpu_settings(profile, gpus)
        else:
            settings |= stand_ins.get_mock_gpu_settings()
        reproduce = ["repro", "reproduce", "--profile", name, "--out", str(directory / "run"), "--runtime", runtime]
        reproduce += ["--yes", *stand_ins.format_options(settings)]

        # As on a login node: no GPU, and the token that the gated data set needs.
        _run_command_logged([*reproduce, "--stage", "prepare"], environment | {"HF_TOKEN": Hub.TOKEN}, expected=0)
        if not any(path.startswith("/xorbs/") for path in hub.requests):
            raise RehearsalFailed("no file came through Xet")
        if list((directory / "cache").rglob("original")):
            raise RehearsalFailed("gpt-oss's second copy of its weights was downloaded")
        hub.requests.clear()

        if not gpus and not downloads_only:
            programs = mock_host.write_nvidia_smi(directory / "bin", mock_gpus)
            environment |= mock_host.CPU_VLLM | {"PATH": programs + os.pathsep + environment["PATH"]}
            if runtime != "native":
                stack.enter_context(define_mock_device(Path(programs, "nvidia-smi")))
            environment.pop("CUDA_VISIBLE_DEVICES", None)
        if not downloads_only:
            # Other rows and sizes are another experiment, so any other verdict would be a fault of the check.
            _run_command_logged(reproduce, environment, expected=INCONCLUSIVE)
        _run_command_logged(
            ["rehearsal.equivalence", str(directory), "files" if downloads_only else "all"], environment, expected=0
        )
        if hub.requests:
            raise RehearsalFailed(f"the Hub was asked for {hub.requests[0]} after `prepare`")
    shutil.rmtree(directory / "cache")
    return {
        "gpus": "real" if gpus else f"{len(mock_gpus)} x mock {mock_gpus[0].name}",
        **json.loads((directory / "equivalence.json").read_text()),
    }


def _run_command_logged(words: list[str], environment: dict[str, str], expected: int) -> None:
    status = subprocess.run([sys.executable, "-m", *words], env=environment, check=False).returncode
    if status != expected:
        raise RehearsalFailed(f"{words[0]} ended with status {status}, not {expected}")


if __name__ == "__main__":
    run_command(app)
