"""`run`: the experiment, from Python."""

from collections.abc import Sequence
from typing import Unpack, overload

from turnahead.api.options import Options, define_run
from turnahead.api.run_results import RunResults, load
from turnahead.store.units import Shard
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import execute_run


@overload
def run(**options: Unpack[Options]) -> RunResults: ...


@overload
def run(
    *, stage: str | Sequence[str] | None, shard: str | None = None, **options: Unpack[Options]
) -> RunResults | None: ...


def run(
    *, stage: str | Sequence[str] | None = None, shard: str | None = None, **options: Unpack[Options]
) -> RunResults | None:
    """Run the experiment, or continue it. The keywords are the options of `turnahead run`.

    There are no results to return where `stage` leaves out the report.
    """
    return execute_and_load(define_run(options), [stage] if isinstance(stage, str) else stage, shard)


def execute_and_load(
    definition: RunDefinition, names: Sequence[str] | None = None, shard: str | None = None
) -> RunResults | None:
    execute_run(definition, names, Shard.parse(shard) if shard else None)
    return load(definition.store.directory) if not names or "report" in names else None
