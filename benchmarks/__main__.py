"""Run the benchmarks that are named, or all, and write runs/benchmarks/NAME.json."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

NAMES = ("laptop", "trees", "training", "sampler", "serving", "gpu_scaling", "commands")

if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no benchmark {unknown.pop()!r}: they are {', '.join(NAMES)}")
    directory = Path("runs/benchmarks")
    directory.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or NAMES:
        text = json.dumps(
            {"cores": os.cpu_count(), name: import_module(f"benchmarks.{name}").run_benchmark()}, indent=1
        )
        (directory / f"{name}.json").write_text(text + "\n")
        print(text)
