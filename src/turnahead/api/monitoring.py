"""`status`: whether a run is alive, what it has spent and has left, and its last error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from turnahead.api.options import FileName
from turnahead.api.planning import Plan, build_plan
from turnahead.api.sweeping import list_point_directories
from turnahead.errors import BadInput
from turnahead.store import records
from turnahead.store.activity import Activity, read_activities
from turnahead.store.store import Store
from turnahead.system.schedulers import SUBMITTED_FILE, read_job_states
from turnahead.system.terminal import format_duration
from turnahead.workflows.definition import RunDefinition

type RunState = Literal["running", "queued", "stopped", "finished"]


@dataclass(frozen=True)
class RunStatus:
    """Print it for the text of `turnahead status`."""

    state: RunState
    stage: str
    """The current stage, or the last one that ran."""
    seconds_spent: float
    tokens_spent: int
    seconds_left: float | None
    tokens_left: float | None
    """None until every remaining stage has been timed, as by a pilot."""
    last_error: str
    details: list[str]

    def __repr__(self) -> str:
        state = self.state + (f", in the stage {self.stage}" if self.stage and self.state != "finished" else "")
        left = "unknown until every stage has been timed, as by --pilot"
        if self.seconds_left is not None:
            tokens = "" if self.tokens_left is None else f" and {self.tokens_left:,.0f} tokens"
            left = f"about {format_duration(self.seconds_left)}{tokens}"
        lines = [f"State: {state}.", f"Spent: {format_duration(self.seconds_spent)} and {self.tokens_spent:,} tokens."]
        lines += [] if self.state == "finished" else [f"Left: {left}."]
        return "\n".join([*lines, f"Last error: {self.last_error or 'none'}.", *self.details])


def status(directory: FileName) -> RunStatus:
    """Read the state of a run or a sweep. It writes nothing, and never makes a run wait."""
    root = Path(directory)
    runs = list_point_directories(root) or [root]
    activities = sorted((each for run in runs for each in read_activities(run)), key=lambda each: each.started_at)
    if not (activities or any((run / "run.json").exists() for run in runs)):
        raise BadInput(f"{root} is not a run directory, or its run has not started")
    alive = [activity for activity in activities if not activity.has_ended]
    jobs, is_queued = _describe_jobs(root)
    details = [*(f"Process {each.process_id} on {each.host}: {each.stage or 'starting'}." for each in alive), *jobs]
    unfinished = [run for run in runs if not (run / "results.json").exists()]
    if len(runs) > 1:
        details.append(f"Points: {len(runs) - len(unfinished)} of {len(runs)} finished.")
    has_failed = bool(activities and activities[-1].error)
    state: RunState = "stopped" if unfinished or has_failed else "finished"
    state = "running" if alive else "queued" if is_queued else state
    plans = [] if state == "finished" else [_read_plan(run) for run in unfinished or runs]
    if len(plans) == 1 and plans[0]:
        details.append(repr(replace(plans[0], title="Stages", notes=[])))
    usage_log = Store(runs[0]).open_usage_log()
    tokens = sum(used["prompts"] + used["replies"] for used in usage_log.get_usage().values())
    stage = next((each.stage for each in reversed(alive or activities) if each.stage), "")
    spent = usage_log.get_durations().total_seconds
    return RunStatus(state, stage, spent, tokens, *_sum_remaining_work(plans), _find_last_error(activities), details)


def _read_plan(directory: Path) -> Plan | None:
    """Return None before the download, or if the run has an object that exists only in another Python process."""
    try:
        return build_plan(replace(RunDefinition.open(directory, verify=False), resume=True))
    except BadInput:
        return None


def _sum_remaining_work(plans: Sequence[Plan | None]) -> tuple[float | None, float | None]:
    costs = [(cost, plan.estimates.get(name)) for plan in plans if plan for name, cost in plan.costs.items()]
    if not all(plans) or any(cost is None and estimate is None for cost, estimate in costs):
        return None, None
    seconds = sum(cost.seconds if cost else estimate or 0 for cost, estimate in costs)
    is_timed = all(cost for cost, _ in costs)
    return seconds, sum(sum(cost.tokens.values()) for cost, _ in costs if cost) if is_timed else None


def _find_last_error(activities: Sequence[Activity]) -> str:
    failed = max((each for each in activities if each.error), key=lambda each: each.updated_at, default=None)
    if failed is None:
        return ""
    time = datetime.fromtimestamp(failed.updated_at).astimezone()
    return f"{failed.error.rstrip('.')} ({time:%Y-%m-%d %H:%M}{f', in {failed.stage}' if failed.stage else ''})"


def _describe_jobs(directory: Path) -> tuple[list[str], bool]:
    """Return a line for each job that is still in the queue, and whether there is one."""
    submitted = records.load_record(directory / SUBMITTED_FILE)
    if not submitted:
        return [], False
    states = read_job_states(submitted["scheduler"], submitted["jobs"])
    if states is None:
        return ["Jobs: the scheduler does not answer on this host."], False
    lines = [
        f"Job {job_id}, {name}: {states[job_id]}." for job_id, name in submitted["jobs"].items() if job_id in states
    ]
    return lines or [f"Jobs: none is in the queue. Their logs are in {directory / 'jobs'}."], bool(states)
