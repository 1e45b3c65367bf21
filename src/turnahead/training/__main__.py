"""`python -m turnahead.training JOB`: what accelerate starts on each GPU."""

import sys
from pathlib import Path

from turnahead.errors import TurnaheadError
from turnahead.training.job import TrainingJob
from turnahead.training.launch import STEP, VERDICT, train_in_process

if __name__ == "__main__":
    try:
        train_in_process(
            TrainingJob.model_validate_json(Path(sys.argv[1]).read_bytes()), lambda step: print(STEP, step, flush=True)
        )
    except TurnaheadError as error:
        print(VERDICT, error, flush=True)
        sys.exit(error.status)
