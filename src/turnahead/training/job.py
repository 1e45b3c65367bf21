"""One arm's training, described so that another process can carry it out."""

from pathlib import Path

from turnahead.config.base import Settings
from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.config.settings import Training

PERFORMANCE_FILE = "performance.json"


class TrainingJob(Settings):
    model_directory: Path
    model: Model
    groups: Path
    tokens: str
    pairs: int
    steps: int
    seed: int
    training: Training
    machine: Machine
    initial_adapter: Path | None = None
    """Training continues from it, and the model with it is the reference."""
    needs_gpu: bool = False
    """The host has one, so training on its CPU would be a fault."""
    trial: tuple[int, int] | None = None
    """The lengths of a history and a reply: take one step on random tokens instead of training."""
    report_directory: Path | None = None
    """For TensorBoard's files, and its name is the run's with any service. Without it, nothing is reported."""
    directory: Path
    """For checkpoints; the trained adapter is left in its `adapter` directory, and the curves in `log.json`.

    `performance.json` has the implementation that ran, its speed and its peak memory.
    """
