"""Expected results, and tolerances that hold together 95% of the time (Bonferroni over the deciding cells)."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any, Literal

from pydantic import BaseModel, Field

from turnahead import get_bundled_path
from turnahead.errors import BadInput
from turnahead.evaluation.statistics import compute_t_quantile
from turnahead.method.pairs import count_usable
from turnahead.results.effects import list_effects
from turnahead.results.schema import Results, read_json
from turnahead.store import migrations

ALPHA = 0.05
FREE_SETTINGS = (
    "seed",
    "attacks.repeats",
    "models.defender.dtype",
    "looks",
    "training_seeds",
    "machine.vllm_options",
    "machine.json_schemas",
)
"""These may differ from the expected run's: the tolerances are meant to cover them."""


class Cell(BaseModel):
    value: float
    tolerance: float
    derivation: str


class Expected(BaseModel):
    format: Literal[1] = 1
    profile: str
    source: str
    primary: str
    """The one effect that decides, such as `future-base.asr.pooled`."""
    primary_size: float | None = None
    cells: dict[str, Cell] = Field(default_factory=dict)
    table4: dict[str, Cell] = Field(default_factory=dict)
    """It informs and does not decide, since the pairing rule is our reading."""
    seeds: list[int] = Field(default_factory=list)
    settings: dict[str, Any] | None = None
    """None stands for those of the shipped profile."""
    environment: dict[str, str] = Field(default_factory=dict)


def load_expected(profile: str, path: Path | None = None) -> Expected | None:
    path = path or next(
        (file for file in get_bundled_path("expected_results").glob("*.json") if file.stem == profile), None
    )
    expected = read_json(Expected, path, "a file of expected results") if path else None
    if expected and expected.settings:
        expected.settings = migrations.drop_removed_settings(expected.settings)
    return expected


def count_table4_pairs(results: Results) -> dict[str, int]:
    future = results.pairs.get("future", {})
    rows = {row: future.get(row, 0) for row in ("both", "present_only", "future_only")}
    totals = {arm: count_usable(kinds) for arm, kinds in results.pairs.items()}
    return rows | {f"{arm}_total": count for arm, count in totals.items()}


def compute_joint_z(cells: int) -> float:
    return NormalDist().inv_cdf(1 - ALPHA / (2 * cells))


def compute_rate_error(percent: float, n: float) -> float:
    """Return a rate's standard error in points, with Agresti and Coull's two added successes and failures."""
    share = (percent / 100 * n + 2) / (n + 4)
    return 100 * math.sqrt(share * (1 - share) / (n + 4))


def record_expected(runs: Sequence[Results], primary: str = "future-base.asr.pooled") -> Expected:
    """Expected results from runs that differ in their seeds alone."""
    seeds = [run.settings.get("seed") for run in runs]
    fixed = [{key: value for key, value in run.settings.items() if key != "seed"} for run in runs]
    if len(runs) < 3 or len(set(seeds)) < len(runs) or any(settings != fixed[0] for settings in fixed):
        raise BadInput("recording takes at least 3 runs with the same settings and different seeds")
    tables, m = [run.get_cells() for run in runs], len(runs)
    t, z, both = (
        compute_t_quantile(1 - ALPHA / (2 * len(tables[0])), m - 1),
        compute_joint_z(len(tables[0])),
        math.sqrt(1 + 1 / m),
    )
    cells = {}
    for name in tables[0]:
        values = [value for table in tables if (value := table[name].value) is not None]
        if len(values) < m:
            raise BadInput(f"{name} has no value in {m - len(values)} of the runs, so it cannot be recorded")
        value, spread, n = fmean(values), stdev(values), fmean(table[name].n for table in tables)
        # A cell that no seed moved can still move on another processor, by no more than sampling would.
        floor = 1 / n if ".t_avg." in name else compute_rate_error(value, n)
        derivation = f"max(t {t:.2f} x sd {spread:.3f} over {m} seeds, z {z:.2f} x error {floor:.3f}) x {both:.3f}"
        tolerance = max(t * spread, z * floor) * both
        cells[name] = Cell(value=round(value, 3), tolerance=round(tolerance, 3), derivation=derivation)
    counts = {row: [count_table4_pairs(run)[row] for run in runs] for row in count_table4_pairs(runs[0])}
    t4 = compute_t_quantile(1 - ALPHA / (2 * len(counts)), m - 1)
    sizes = [effect.difference.value or 0.0 for run in runs for effect in list_effects(run) if effect.name == primary]
    if len(sizes) < m:
        raise BadInput(f"these runs have no effect named {primary}")
    return Expected(
        profile=runs[0].profile,
        source=f"Recorded from {m} seeds. Each tolerance is a prediction interval for one more seed.",
        primary=primary,
        primary_size=round(fmean(sizes), 3),
        cells=cells,
        table4={
            row: Cell(
                value=round(fmean(values), 1),
                tolerance=round(t4 * stdev(values) * both, 1),
                derivation=f"t {t4:.2f} x sd {stdev(values):.1f} over {m} seeds x {both:.3f}",
            )
            for row, values in counts.items()
        },
        seeds=sorted(int(str(seed)) for seed in seeds),
        settings={key: value for key, value in fixed[0].items() if key not in FREE_SETTINGS},
        environment={key: value for key, value in runs[0].manifest.items() if not key.startswith(("seed", "revision"))},
    )
