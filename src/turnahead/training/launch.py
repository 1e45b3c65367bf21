"""Carry out a training job: in this process on a CPU, and under accelerate on GPUs, which frees them afterwards."""

import subprocess
import sys
from collections.abc import Callable, Sequence

from turnahead.errors import BadInput, StageFailed
from turnahead.system import processes
from turnahead.system.gpus import Gpu, join_uuids, list_gpus
from turnahead.training.job import TrainingJob

STEP = "turnahead-step"
VERDICT = "turnahead-error"


def select_training_gpus(gpus: Sequence[Gpu], min_free_gib: float | None, batch_size: int) -> list[Gpu]:
    """Return the GPUs of the largest type, so that all ranks have one speed. Each takes a pair or more."""
    fitting = [gpu for gpu in gpus if gpu.free_gib >= (min_free_gib or 0)]
    if not fitting:
        best = max(gpus, key=lambda gpu: gpu.free_gib)
        raise BadInput(
            f"training needs {min_free_gib:g} GiB free on a GPU (machine.gpu_gib), and {best.label} has "
            f"{best.free_gib:.0f} of {best.gib:.0f} GiB free. Stop other programs on it, take a smaller profile, or "
            "run the other stages here with --stage and train on another host"
        )
    largest = max(fitting, key=lambda gpu: gpu.gib)
    return [gpu for gpu in fitting if gpu.name == largest.name][:batch_size]


def run_job(job: TrainingJob, on_step: Callable[[int], None] = lambda step: None) -> None:
    gpus = list_gpus(job.machine.cpu_only)
    if not gpus:
        train_in_process(job, on_step)
    elif job.machine.train_on_cpu:
        train_with_accelerate(job, [], on_step)
    else:
        trainers = select_training_gpus(gpus, job.machine.gpu_gib, job.training.batch)
        train_with_accelerate(job.model_copy(update={"needs_gpu": True}), trainers, on_step)


def train_in_process(job: TrainingJob, on_step: Callable[[int], None]) -> None:
    from turnahead.training import recipe

    if job.trial:
        recipe.run_trial_step(job, *job.trial)
    else:
        recipe.run_training(job, on_step)


def train_with_accelerate(job: TrainingJob, gpus: Sequence[Gpu], on_step: Callable[[int], None]) -> None:
    """Train with one process on each of `gpus`, or with one on the CPU."""
    count = max(1, len(gpus))
    job.directory.mkdir(parents=True, exist_ok=True)
    description, log = job.directory / "job.json", job.directory / "output.log"
    description.write_text(job.model_dump_json())
    # Every option is given, so that a user's own accelerate configuration changes nothing.
    (config := job.directory / "accelerate.yaml").write_text(
        f"compute_environment: LOCAL_MACHINE\ndistributed_type: {'MULTI_GPU' if count > 1 else 'NO'!r}\n"
        f"num_machines: 1\nnum_processes: {count}\nmixed_precision: 'no'\nuse_cpu: false\n"
        f"main_process_ip: 127.0.0.1\nmain_process_port: {processes.find_free_port()}\n"
    )
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config)]
    command += ["--module", "turnahead.training", str(description)]
    # TRL refuses a single process that sees several GPUs.
    environment = processes.ON_LOOPBACK | {"CUDA_VISIBLE_DEVICES": join_uuids(gpus)}
    cause = None
    with log.open("w") as errors, processes.run_process(command, environment, subprocess.PIPE, errors) as process:
        assert process.stdout is not None
        for line in process.stdout:
            word, _, rest = line.decode(errors="replace").strip().partition(" ")
            if word == STEP:
                on_step(int(rest))
            elif word == VERDICT:
                cause = rest
        if process.wait():
            raise StageFailed(
                f"training failed: {f'{cause} (its log: {log})' if cause else processes.diagnose_log(log)}"
            )
