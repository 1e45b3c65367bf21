"""`sweep`: a grid over any settings, in which every shared call is made once."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from turnahead.api.estimating import can_estimate, estimate_seconds
from turnahead.api.options import FileName, Options, collect_values, define_run, select_largest_profile
from turnahead.api.run_results import load
from turnahead.config import profiles
from turnahead.errors import BadInput, StageFailed
from turnahead.pipeline.planner import compute_cost, read_statuses
from turnahead.reporting.grid import SUFFIXES, Grid, GridPoint
from turnahead.reporting.report import format_table
from turnahead.reporting.tables import Table
from turnahead.results.schema import get_public_settings
from turnahead.stages.train import Train
from turnahead.store import records
from turnahead.store.store import Store
from turnahead.store.units import Shard
from turnahead.system.gpus import list_gpus
from turnahead.system.terminal import format_duration
from turnahead.workflows import sweep as sweeps
from turnahead.workflows.execution import build_workflow
from turnahead.workflows.sweep import SweepPoint

MAX_POINTS = 1000
type GridOption = Mapping[str, Sequence[Any]] | Sequence[str] | str


@dataclass(frozen=True)
class Sweep:
    directory: Path
    points: list[SweepPoint]

    def execute(self, stage: Sequence[str] | None, shard: str | None, equal_steps: bool) -> Grid | None:
        parsed_shard = Shard.parse(shard) if shard else None
        if shard and not stage:
            raise BadInput("--shard needs --stage")
        stem, description = self.directory / "sweep", records.load_record(self.directory / sweeps.POINTS_FILE)
        if description is None and (path := next((p for s in SUFFIXES if (p := stem.with_suffix(s)).exists()), None)):
            raise BadInput(f"{path} is not of a sweep in this directory. Give --out a new directory")
        previous = {suffix: records.read_bytes(stem.with_suffix(suffix)) for suffix in SUFFIXES}
        sweeps.execute_sweep(self.directory, self.points, stage, parsed_shard, equal_steps)
        if stage and "report" not in stage:
            return None
        results = [load(point.run.store.directory) for point in self.points]
        labels = [
            sweeps.format_labels(point.values, each.settings) for point, each in zip(self.points, results, strict=True)
        ]
        grid = Grid(list(map(GridPoint, labels, results, strict=True)))
        if previous[".csv"] not in (b"", grid.format_csv().encode()):
            Store(self.directory).archive_paths(*(stem.with_suffix(suffix) for suffix in SUFFIXES))
        grid.write_files(stem)
        return grid

    def describe_cost(self) -> str:
        """A stage with the key of an earlier point's is counted there alone."""
        seen_keys, rows, total_seconds = set[tuple[str, str]](), [], list[float | None]()
        for point in self.points:
            context, statuses = point.run.context, {}
            for step in read_statuses(build_workflow(point.run).steps, context).values():
                for stage, status in step.items():
                    with suppress(StageFailed):  # Its key depends on a result that does not exist yet.
                        if stage.name in ("preflight", "trees"):
                            if (key := (stage.name, stage.get_cache_key(context) + str(status))) in seen_keys:
                                continue
                            seen_keys.add(key)
                    statuses[stage] = status
            seconds = cost.seconds if (cost := compute_cost(statuses, context)) else None
            if seconds is None and can_estimate(point.run):
                seconds = estimate_seconds(point.run, statuses, len(list_gpus(point.run.machine.cpu_only)) or 1)
            total_seconds.append(seconds)
            tree_calls = sum(each.max_remaining_calls for stage, each in statuses.items() if stage.name == "trees")
            other_calls = sum(each.max_remaining_calls for each in statuses.values()) - tree_calls
            steps = sum(each.total - each.done for stage, each in statuses.items() if isinstance(stage, Train))
            time = "" if seconds is None else format_duration(seconds)
            rows.append([*point.labels.values(), f"{tree_calls:,}", f"{steps:,}", f"{other_calls:,}", time])
        header = [*self.points[0].values, "Tree calls", "Training steps", "Other calls", "Time"]
        known = [seconds for seconds in total_seconds if seconds is not None]
        time = f"about {format_duration(sum(known))} at most"
        if len(known) < len(total_seconds):
            time = "unknown. Run the sweep with --pilot 16 first"
        note = f"Each figure is an upper bound, since a call that two points share is made once. Time: {time}."
        return format_table(Table(f"Sweep: {len(self.points)} points, in {self.directory}", header, rows, note))


def sweep(
    *,
    grid: GridOption,
    stage: str | Sequence[str] | None = None,
    shard: str | None = None,
    equal_steps: bool = True,
    **options: Unpack[Options],
) -> Grid | None:
    """Run every point of `grid`, which lists values by dotted key. The other keywords are those of `run`.

    There is nothing to return where `stage` leaves out the report.
    """
    return define_sweep(grid, options).execute([stage] if isinstance(stage, str) else stage, shard, equal_steps)


def define_sweep(grid: GridOption, options: Options, verify: bool = True) -> Sweep:
    """Every point's settings and files are checked here, before any of them runs."""
    axes, fixed = _parse_grid(grid), collect_values(options.get("set"))
    if not (out := options.get("out")):
        raise BadInput("a sweep needs --out DIR")
    if both := axes.keys() & fixed.keys():
        raise BadInput(f"{min(both)} is given in both --grid and --set")
    root, profile = Path(out).absolute(), options.get("profile") or select_largest_profile()[0]
    points: dict[Path, SweepPoint] = {}
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        point_options = options | {"profile": profile, "set": fixed | values}
        labels = sweeps.format_labels(values, get_public_settings(define_run(point_options, verify).experiment))
        directory = sweeps.get_point_directory(root, labels)
        if directory in points:
            raise BadInput(f"--grid has the point {points[directory].name} twice")
        points[directory] = SweepPoint(values, define_run(point_options | {"out": directory}, verify))
    return Sweep(root, list(points.values()))


def list_point_directories(directory: FileName) -> list[Path]:
    """It is empty unless `directory` holds a sweep."""
    return [Path(directory, name) for name in records.load_record(Path(directory, sweeps.POINTS_FILE)) or ()]


def _parse_grid(grid: GridOption) -> dict[str, list[Any]]:
    if isinstance(grid, Mapping):
        entries = list(grid.items())
    else:
        entries = [_parse_axis(text) for text in ([grid] if isinstance(grid, str) else grid)]
    axes: dict[str, list[Any]] = {}
    for key, values in entries:
        if key in axes or isinstance(values, str) or not values:
            raise BadInput(f"--grid must name {key} once, with a list of its values")
        if key.startswith("machine.") or key == "name":
            raise BadInput(f"--grid takes settings of the experiment, and {key} is none")
        axes[key] = list(values)
    if not len(axes) >= 1 or math.prod(map(len, axes.values())) > MAX_POINTS:
        raise BadInput(f"a sweep needs --grid KEY=A,B, with at most {MAX_POINTS:,} points in all")
    return axes


def _parse_axis(text: str) -> tuple[str, Sequence[Any]]:
    """The values are those of a TOML list, or else plain texts between commas."""
    key, equals, listed = (part.strip() for part in text.partition("="))
    if not (key and equals and listed):
        raise BadInput(f"--grid takes KEY=A,B, such as training.beta=0.1,0.3, and not {text!r}")
    if listed.startswith(("[", "{", '"', "'")):
        with suppress(tomllib.TOMLDecodeError):
            return key, tomllib.loads(f"values = [{listed}]")["values"]
    return key, [profiles.parse_change(f"{key}={value.strip()}")[1] for value in listed.removesuffix(",").split(",")]
