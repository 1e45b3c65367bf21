"""A sweep as the launchers see it: the arguments that describe it in a container or a job, and its points."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from turnahead.api.options import Options
from turnahead.api.sweeping import Sweep, define_sweep
from turnahead.config import profiles
from turnahead.errors import BadInput


@dataclass(frozen=True)
class SweepLaunch:
    sweep: Sweep
    arguments: list[str]


def create_sweep_launch(grid: Sequence[str] | None, unequal_steps: bool, options: Options) -> SweepLaunch | None:
    """The values are taken from the points' profiles, where each path is absolute."""
    if not grid:
        if unequal_steps:
            raise BadInput("--unequal-steps goes with --grid")
        return None
    sweep, arguments = define_sweep(grid, options, verify=False), ["--unequal-steps"] * unequal_steps
    serialized = (profiles.serialize_profile(point.run.get_portable_profile()) for point in sweep.points)
    tables = [profiles.flatten_table(json.loads(text)) for text in serialized]
    for key in sweep.points[0].values:
        if not all(key in table for table in tables):
            raise BadInput(
                f"--grid {key}: in a container or a job, the key must be that of one setting, not of a table"
            )
        values = dict.fromkeys(json.dumps(table[key], ensure_ascii=False) for table in tables)
        arguments += ["--grid", f"{key}={','.join(values)}"]
    return SweepLaunch(sweep, arguments)
