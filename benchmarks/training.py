"""The kit's trainer against stock TRL at its best, on the same batches, with the reference pass included.

The pairs have the paper's shape at an eighth of its lengths: five turns, and replies from a short refusal to the limit.
"""

import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import datasets

from benchmarks.stock import create_stock_trainer
from testbed.random_models import END, create_job, save_random_model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.training import recipe
from turnahead.training.data import EncodedGroup, create_batches

VOCABULARY, LIMIT, EPOCHS, BATCH = 4096, 250, 4.8, 32
SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2, "num_attention_heads": 8}


def create_groups(batching: str) -> list[EncodedGroup]:
    """Shuffled: one pair a history, as in a batch drawn from 10,000 pairs. Siblings: every pair among 10 replies."""
    rng = random.Random(0)

    def draw_tokens(count: int) -> list[int]:
        return rng.choices(range(2, VOCABULARY), k=count)

    def draw_reply() -> list[int]:
        return [*draw_tokens(rng.randint(3, 12) if rng.random() < 0.3 else rng.randint(12, LIMIT - 1)), END]

    def draw_history(turn: int) -> list[int]:
        return draw_tokens(10 + turn * 12 + sum(len(draw_reply()) for _ in range(turn - 1)))

    if batching == "shuffled":
        return [EncodedGroup(draw_history(1 + n % 5), [draw_reply(), draw_reply()], [(0, 1)]) for n in range(80)]
    splits = zip(range(1, 6), rng.sample((1, 3, 5, 7, 9), 5), strict=True)
    return [
        EncodedGroup(
            draw_history(turn), [draw_reply() for _ in range(10)], [(c, r) for c in range(bad, 10) for r in range(bad)]
        )
        for turn, bad in splits
    ]


def time_training(
    model: Path, batching: str, micro_batch: int | None, steps: int | None = None, **more: Any
) -> dict[str, float]:
    """Time stock TRL, or the kit's trainer if `micro_batch` is None. Loading the model is excluded for both."""
    datasets.disable_progress_bars()
    families = create_groups(batching)
    steps = steps or round(EPOCHS * sum(len(family.pairs) for family in families) / BATCH)
    with tempfile.TemporaryDirectory() as directory:
        job = create_job(model, Path(directory), steps, "auto", {"checkpoint_steps": 1000}, batching=batching)
        order, tokens, computed = (
            create_batches(families, job.training, steps, job.seed),
            ChatTokenizer(model, job.model),
            [],
        )
        started = time.perf_counter()
        if micro_batch:
            trainer = create_stock_trainer(job, families, order, micro_batch, **more)
        else:
            trainer = recipe.build_trainer(job, families, tokens)
            trainer.compute_reference()
        embedding = trainer.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
        trainer.train()
        seconds = time.perf_counter() - started
    # Not getrusage, whose peak a child inherits from its parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return {"seconds": round(seconds, 2), "tokens in the steps": sum(computed), "peak MiB": round(peak)}


def time_in_subprocess(*arguments: Any, **more: Any) -> dict[str, float]:
    """Run the measurement in a subprocess, so that its peak memory is separate."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_training, *arguments, **more).result()


def run_benchmark() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        model = save_random_model(Path(directory), "llama", VOCABULARY, num_key_value_heads=2, **SIZES)
        # By default TRL pads to a multiple of 128, which helps a GPU. Give it the better of both.
        options = [(micro, pad) for micro in (1, 2, 4) for pad in (None, "auto")]
        trials = {
            option: time_training(model, "shuffled", option[0], 1, pad_to_multiple_of=option[1])
            for option in options[:1] + options
        }
        micro, pad = min(trials, key=lambda option: trials[option]["seconds"])
        result: dict[str, Any] = {"stock's best micro-batch": micro, "stock's best padding": pad}
        for batching in ("shuffled", "siblings"):
            stock, actual = (
                time_in_subprocess(model, batching, micro, pad_to_multiple_of=pad),
                time_in_subprocess(model, batching, None),
            )
            result[batching] = {"stock": stock, "ours": actual, "ratio": round(stock["seconds"] / actual["seconds"], 2)}
    lengths = [(len(family.prompt), *map(len, family.replies)) for family in create_groups("shuffled")]
    bound = sum(2 * (h + max(c, r)) for h, c, r in lengths) / sum(map(sum, lengths))
    result["shuffled"] |= {
        "bound": round(bound, 2),
        "share of the bound": round(result["shuffled"]["ratio"] / bound, 2),
    }
    return result
