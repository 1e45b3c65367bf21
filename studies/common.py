"""What the studies share: where they write, and running a profile in this process."""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["TQDM_DISABLE"] = "1"

from turnahead.api.run_results import RunResults
from turnahead.api.running import execute_and_load
from turnahead.config import profiles
from turnahead.results.schema import Results
from turnahead.workflows.definition import RunDefinition

ROOT = Path(os.environ.get("TURNAHEAD_STUDIES", "runs/studies")).absolute()
FRESH_SEEDS = range(201, 211)
"""Used neither to settle a game nor to record its results."""


def define_study_run(profile: str, seed: int, values: dict[str, Any] | None = None) -> RunDefinition:
    """Variants of a seed share a directory, its trees and its untrained arm. `tiny`'s seeds share their model."""
    directory = ROOT / (profile if profile == "tiny" else f"{profile}-{seed}")
    # One thread, so that two studies can run side by side on two cores.
    return RunDefinition.create(
        profiles.load_profile(profile, values={"seed": seed, "machine.threads": 1, **(values or {})}), directory
    )


def finish_run(definition: RunDefinition) -> RunResults:
    return execute_and_load(definition)


def compute_pooled_asr(results: Results, arm: str) -> float:
    return sum(attack.asr.value or 0 for attack in results.arms[arm].attacks.values()) / 2


def report_study(name: str, figures: Any, met: bool = True) -> None:
    """Store and print a study's figures. A missed target is exit status 1."""
    ROOT.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"target_met": met, "figures": figures}, indent=1)
    (ROOT / f"{name}.json").write_text(text + "\n")
    print(text)
    sys.exit(0 if met else 1)
