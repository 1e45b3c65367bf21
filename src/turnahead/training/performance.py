"""Record which implementation trained, at what speed and with how much GPU memory."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from turnahead.store import records
from turnahead.system.host import GIB
from turnahead.training.job import PERFORMANCE_FILE
from turnahead.training.trainer import PrefixTreeDPOTrainer


class PerformanceRecorder(TrainerCallback):
    def __init__(self, trainer: PrefixTreeDPOTrainer) -> None:
        self._trainer, self._started_at = trainer, 0.0
        self._steps: list[tuple[int, float]] = []
        """The token count and the seconds of each."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started_at = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A step reads its loss on the host, so the GPU has finished its passes.
        self._steps.append((self._trainer.count_tokens(state.global_step - 1), time.perf_counter() - self._started_at))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        steps, is_cuda = self._steps[1:] or self._steps, args.device.type == "cuda"  # The first step compiles kernels.
        seconds = sum(seconds for _, seconds in steps)
        performance = {
            "path": self._trainer.describe_path(),
            "device": args.device.type,
            "process_count": args.world_size,
            "tokens_per_second": round(sum(count for count, _ in steps) / seconds) if steps else None,
            "peak_gib": round(torch.cuda.max_memory_reserved() / GIB, 1) if is_cuda else None,
        }
        records.save_record(Path(args.output_dir, PERFORMANCE_FILE), performance)
