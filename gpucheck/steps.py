"""The steps of the check. Each runs in a process of its own: `python -m gpucheck.steps STEP SCALE DIRECTORY`."""

import asyncio
import json
import math
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import torch

import turnahead
from gpucheck.checkpoints import SCALES, Scale, write_checkpoint
from testbed.random_models import END
from turnahead.chat import Reply, Sampling, user
from turnahead.config import profiles
from turnahead.engine.loading import configure_torch, select_device
from turnahead.models.local import LocalModel
from turnahead.models.similarity import Encoder
from turnahead.models.vllm.rates import TYPICAL_TOKENS
from turnahead.stages.preflight import get_longest_lengths
from turnahead.store import records
from turnahead.system.gpus import list_gpus
from turnahead.system.host import GIB
from turnahead.training import launch
from turnahead.training.data import SiblingGroup
from turnahead.training.job import PERFORMANCE_FILE, TrainingJob

STEP_COUNT = 3
"""Of the timed training. The first is a warm-up."""
Figures = dict[str, Any]


def write_checkpoints(scale: Scale, directory: Path) -> Figures:
    write_checkpoint(scale.defender, directory / "defender", select_device(cpu_only=False))
    write_checkpoint(scale.encoder, directory / "encoder", select_device(cpu_only=False))
    return {"file_gib": round(sum(file.stat().st_size for file in directory.glob("*/*.safetensors")) / GIB, 2)}


def train_longest_pair(scale: Scale, directory: Path) -> Figures:
    """Run the preflight's training step."""
    experiment = profiles.load_profile(scale.profile).experiment
    limits = experiment.trees.attacker.max_tokens, experiment.trees.defender.max_tokens
    lengths = get_longest_lengths(experiment.trees.turns, *limits, experiment.models.defender.context)
    history, reply = (round(scale.length_factor * length) for length in lengths)
    job = create_job(scale, directory, "longest", steps=1, batch=max(1, len(list_gpus())))
    launch.run_job(job.model_copy(update={"trial": (history, reply)}))
    performance = records.load_record(job.directory / PERFORMANCE_FILE)
    del performance["tokens_per_second"]  # One step is only a warm-up.
    return {"history_tokens": history, "reply_tokens": reply, **performance}


def train_typical_pairs(scale: Scale, directory: Path, compile_mode: str = "never") -> Figures:
    """Whole batches with the lengths that `plan` assumes, and no history shared between two pairs."""
    rng, typical = random.Random(0), TYPICAL_TOKENS["defender"]
    job = create_job(scale, directory, f"typical-{compile_mode}", STEP_COUNT, compile_mode=compile_mode)
    max_reply = profiles.load_profile(scale.profile).experiment.trees.defender.max_tokens

    def draw_tokens(mean_length: int) -> list[int]:
        length = max(2, round(scale.length_factor * mean_length * rng.uniform(0.1, 1.9)))
        return rng.choices(range(2, scale.defender["vocab_size"]), k=length)

    def draw_group() -> SiblingGroup:
        replies = [Reply("", token_ids=[*draw_tokens(min(typical.reply, max_reply // 2)), END]) for _ in range(2)]
        return SiblingGroup([], draw_tokens(typical.prompt), replies, [(0, 1)])

    pair_count = STEP_COUNT * job.training.batch
    job.groups.write_bytes(b"".join(orjson.dumps(draw_group()) + b"\n" for _ in range(pair_count)))
    launch.run_job(job.model_copy(update={"pairs": pair_count}))
    losses = records.load_record(job.directory / "log.json")["loss"]
    _require(abs(losses[0] - math.log(2)) < 0.1, f"a fresh adapter's first loss is {losses[0]:.3f}, and not ln 2")
    return {"pair_count": pair_count, "losses": losses, **records.load_record(job.directory / PERFORMANCE_FILE)}


def sample_replies(scale: Scale, directory: Path) -> Figures:
    """Siblings of a tree, in this process."""
    rng, job = random.Random(0), create_job(scale, directory, "sampling", steps=1)
    history_length, reply_length = (max(8, round(scale.length_factor * length)) for length in (500, 64))
    histories = [" ".join(f"t{rng.randrange(2, 500)}" for _ in range(history_length)) for _ in range(4)]
    model = LocalModel(job.model_directory, job.model.model_copy(update={"context": 4096}), job.machine)

    async def measure_rate(max_tokens: int) -> float:
        started_at, sampling = time.perf_counter(), Sampling(max_tokens, temperature=1.0)
        calls = [model.chat(None, [user(history)], sampling, seed) for history in histories for seed in range(10)]
        token_count = sum(answer.reply_tokens for answer in await asyncio.gather(*calls))
        return token_count / (time.perf_counter() - started_at)

    asyncio.run(measure_rate(2))  # A warm-up.
    rate = asyncio.run(measure_rate(reply_length))
    return {"path": model.path, "tokens_per_second": round(rate), "peak_gib": _get_peak_gib()}


def compare_texts(scale: Scale, directory: Path) -> Figures:
    gpus = list_gpus()
    encoder, text = Encoder(directory / "encoder", gpu=gpus[0] if gpus else None), "t3 t4 t5 " * 100
    _require(encoder.device.type == ("cuda" if gpus else "cpu"), "the similarity model is not on the GPU")
    similarity = asyncio.run(encoder.similarity(text, text))
    _require(abs(similarity - 1) < 1e-3, f"a text's similarity to itself is {similarity}")
    return {"device": encoder.device.type, "peak_gib": _get_peak_gib()}


def run_tiny(scale: Scale, directory: Path) -> Figures:
    results = turnahead.run(profile="tiny", out=directory / "tiny", set={"machine.cpu_only": False})
    _require(results.status == 0, f"tiny did not pass: {' '.join(results.verdict.reasons)}")
    return {"verdict": results.verdict.headline, "gpus": results.manifest["gpus"], "peak_gib": _get_peak_gib()}


def create_job(
    scale: Scale, directory: Path, name: str, steps: int, batch: int | None = None, compile_mode: str = "never"
) -> TrainingJob:
    # The word tokenizer has no reasoning format.
    values = {"models.defender.reasoning": "none", "machine.compile": compile_mode}
    profile = profiles.load_profile(scale.profile, values=values)
    training = profile.experiment.training
    return TrainingJob(
        model_directory=directory / "defender",
        model=profile.experiment.models.defender,
        groups=directory / f"{name}.jsonl",
        tokens="sampled",
        pairs=1,
        steps=steps,
        seed=0,
        training=training.model_copy(update={"batch": batch or training.batch}),
        machine=profile.machine.model_copy(update={"gpu_gib": None} if scale.length_factor < 1 else {}),
        directory=directory / name,
    )


def _require(condition: bool, error_message: str) -> None:
    if not condition:
        raise turnahead.BadInput(error_message)


def _get_peak_gib() -> float | None:
    return round(torch.cuda.max_memory_reserved() / GIB, 1) if torch.cuda.is_initialized() else None


STEPS: dict[str, Callable[[Scale, Path], Figures]] = {
    "checkpoints": write_checkpoints,
    "longest_pair": train_longest_pair,
    "training": train_typical_pairs,
    "sampling": sample_replies,
    "similarity": compare_texts,
    "tiny": run_tiny,
    "compiled_training": partial(train_typical_pairs, compile_mode="always"),
}

if __name__ == "__main__":
    step_name, scale_name, work_directory = sys.argv[1:]
    configure_torch()
    figures = STEPS[step_name](SCALES[scale_name], Path(work_directory))
    Path(work_directory, f"{step_name}.json").write_text(json.dumps(figures))
