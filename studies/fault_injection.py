"""Run `tiny` with a part of the method tampered with, on a copy of a clean run's trees."""

import random
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from studies.common import finish_run
from turnahead.api.run_results import RunResults
from turnahead.method.tree import Candidate, Tree, Turn
from turnahead.stages import pairs
from turnahead.store.directory import claim_directory
from turnahead.workflows.definition import RunDefinition


def run_with_fault(clean: RunDefinition, fault: AbstractContextManager[Any], keep_trees: bool = True) -> RunResults:
    with tempfile.TemporaryDirectory() as directory:
        copy = RunDefinition.create(clean.profile, Path(directory))
        claim_directory(copy.store.directory)
        for name in ("models", "preflight", "trees") if keep_trees else ("models", "preflight"):
            shutil.copytree(clean.store.directory / name, copy.store.directory / name)
        with fault:
            return finish_run(copy)


def patch_turns(change: Callable[[Turn], list[Candidate]]) -> AbstractContextManager[Any]:
    read_units = pairs.read_units

    def read_changed_units(value_type: Any, paths: Iterable[Path]) -> Iterator[Any]:
        for value in read_units(value_type, paths):
            if isinstance(value, Tree):
                value = replace(value, turns=[replace(turn, candidates=change(turn)) for turn in value.turns])
            yield value

    return patch.object(pairs, "read_units", read_changed_units)


def patch_shuffled_futures(seed: int) -> AbstractContextManager[Any]:
    rng = random.Random(seed)

    def shuffle_followups(turn: Turn) -> list[Candidate]:
        others = rng.sample(turn.candidates, len(turn.candidates))
        return [replace(own, followups=other.followups) for own, other in zip(turn.candidates, others, strict=True)]

    return patch_turns(shuffle_followups)
