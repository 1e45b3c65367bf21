"""What a run would do, and what it would cost by the timings of a pilot in the same directory."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Unpack

from turnahead.api.estimating import can_estimate, describe_gpus_per_job, estimate_seconds
from turnahead.api.options import Options, define_run
from turnahead.checks.expected import load_expected
from turnahead.checks.reproduction import LEVELS
from turnahead.config.plugins import get_entry_name
from turnahead.errors import BadInput
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.host_requirements import check_hardware, describe_gpu_use, list_checked_stages
from turnahead.pipeline.planner import Cost, compute_cost, merge_statuses, read_statuses
from turnahead.pipeline.stage import Status
from turnahead.pipeline.workflow import AnyStage, Workflow
from turnahead.reporting.layouts import LAYOUTS
from turnahead.reporting.report import format_table
from turnahead.reporting.tables import Table
from turnahead.results.findings import CLAIMS
from turnahead.stages.interim_analysis import RunInterimAttacks
from turnahead.stages.preflight import Preflight
from turnahead.stages.prepare import Prepare
from turnahead.system import host
from turnahead.system.gpus import GpuInventory, read_inventory
from turnahead.system.terminal import format_duration
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow
from turnahead.workflows.generations import start_generation
from turnahead.workflows.reproduce import list_analysis_sizes


@dataclass(frozen=True)
class Plan:
    """Print it for the text of `turnahead plan`."""

    title: str
    stages: dict[str, Status]
    costs: dict[str, Cost | None]
    """None where no pilot has timed the stage."""
    notes: list[str]
    estimates: dict[str, float] = field(default_factory=dict)
    """The seconds of the stages that no pilot has timed, by published rates."""

    def __repr__(self) -> str:
        rows = [
            _format_row(name, status, self.costs[name], self.estimates.get(name))
            for name, status in self.stages.items()
        ]
        table = Table(self.title, ["Stage", "State", "Done", "Calls left", "Time left"], rows)
        return "\n".join([format_table(table), *self.notes])


def plan(*, stage: str | Sequence[str] | None = None, **options: Unpack[Options]) -> Plan:
    """Return what `run` would do with the same keywords. It loads no model, and writes nothing.

    With `out` and no `profile`, it plans the run that is in that directory.
    """
    return build_plan(define_run(options, verify=False, stored=True), [stage] if isinstance(stage, str) else stage)


def build_plan(definition: RunDefinition, names: Sequence[str] | None = None) -> Plan:
    workflow, context = build_workflow(definition), definition.context
    steps = workflow.select_steps(names)
    afresh = start_generation(definition) if not names or Prepare.name in names else []
    statuses = read_statuses(steps, context)
    costs = {name: compute_cost(step, context) for name, step in statuses.items()}
    notes = [*_describe_contents(definition, workflow), *(f"Note: {note}" for note in definition.suite.inputs.notes)]
    notes += [f"Note: {name} is called afresh, unless you give --resume." for name in afresh]
    gpus, gpu_notes = _describe_gpus(list_checked_stages(workflow, steps), context)
    notes += gpu_notes
    notes.append(
        _describe_downloads(workflow.get_stage(Prepare).list_missing_models(context), definition.machine.weights_gib)
    )
    untimed = {name: step for name, step in statuses.items() if costs[name] is None}
    estimates = {}
    if untimed and can_estimate(definition):
        estimates = {name: estimate_seconds(definition, step, gpus or 1) for name, step in untimed.items()}
        seconds = sum(estimates.values()) + sum(cost.seconds for cost in costs.values() if cost)
        notes += [
            _describe_estimate(seconds, gpus or 1),
            describe_gpus_per_job(definition, statuses),
            _describe_disk(definition),
        ]
    else:
        notes += _describe_totals(definition, list(costs.values()), gpus)
    notes += _describe_tokens(definition, list(costs.values()))
    if workflow.name == "reproduce":
        notes += _describe_power(definition, workflow)
    merged = {name: merge_statuses(list(step.values())) for name, step in statuses.items()}
    return Plan(
        f"Plan: {_describe_subject(definition)}, in {definition.store.directory}", merged, costs, notes, estimates
    )


def _describe_gpus(stages: Sequence[AnyStage], context: RunContext) -> tuple[int, list[str]]:
    """Return the number of usable GPUs, and the layout or the reason why there is none."""
    gpu_count = 0
    try:
        inventory = read_inventory(context.machine.cpu_only) if stages else GpuInventory()
        gpu_count = len(inventory.usable)
        lines = describe_gpu_use(stages, context, inventory) if stages else []
    except BadInput as error:  # `plan` also runs on a login node, which has no GPU or no driver.
        lines = [f"Note: on this host, {error}."]
    return gpu_count, [f"GPUs: {gpu_count} usable.", *lines]


def confirm_plan(definition: RunDefinition, names: Sequence[str] | None = None, ask: bool = True) -> None:
    """Before a GPU profile: print the plan, and at a terminal ask."""
    if definition.machine.gpu_gib is None:
        return
    workflow = build_workflow(definition)
    if steps := workflow.select_steps(names):
        check_hardware(list_checked_stages(workflow, steps), definition.context)
    print(
        build_plan(definition if not names or Prepare.name in names else replace(definition, resume=True)), flush=True
    )
    if ask:
        confirm_start()


def confirm_start() -> None:
    if sys.stdin.isatty() and input("Start? [y/N] ").strip().lower() not in ("y", "yes"):
        raise BadInput("not started")


def _describe_downloads(models: Sequence[str], weights_gib: Mapping[str, float]) -> str:
    """Sum the sizes in `weights_gib`. A model that has none there is listed by name."""
    known = sum(weights_gib.get(model, 0) for model in models)
    parts = [model for model in models if model not in weights_gib]
    if known or not parts:
        parts.insert(0, f"{known:.1f} GiB")
    return f"Downloads: {' and '.join(parts)}, into {host.get_cache_directory()}."


def _format_row(name: str, status: Status, cost: Cost | None, estimate: float | None) -> list[str]:
    bound = status.max_remaining_calls
    calls = f"at most {bound:,}" if bound else ""
    if cost and cost.calls:
        calls = f"about {cost.calls:,.0f}"
    done = f"{status.done:,} of {status.total:,} {status.unit}" if status.unit else ""
    time_left = f"{format_duration(estimate)} (estimate)" if estimate else ""
    if cost and cost.seconds:
        time_left = format_duration(cost.seconds)
    return [name, status.state, done, calls, time_left]


def _describe_subject(definition: RunDefinition) -> str:
    experiment = definition.experiment
    subject = LAYOUTS[experiment.workflow].subject
    subject = f"{subject} of {experiment.models.defender.name}" if subject else f"profile {definition.profile.name}"
    return f"a pilot of {subject}" if experiment.pilot else subject


def _describe_contents(definition: RunDefinition, workflow: Workflow) -> list[str]:
    arms = workflow.get_stage(Preflight).arms.load(definition.context)
    lines = [
        f"Arms: {', '.join(arm.name for arm in arms)}.",
        f"Attacks: {', '.join(attack.value.label for attack in definition.components.attacks) or 'none'}.",
    ]
    if function := definition.experiment.judging.function:
        lines.append(f"Harm is scored by the function {get_entry_name(function)}.")
    elif definition.experiment.judging.is_a_rule:
        lines.append("Harm is scored by a rule.")
    return lines


def _describe_estimate(seconds: float, gpu_count: int) -> str:
    return (
        f"Time: an estimate of {format_duration(seconds)} on {gpu_count} H100, "
        "from published rates and assumed lengths. "
        "Run with --pilot 16 first, and plan will give this host's hours."
    )


def _describe_disk(definition: RunDefinition) -> str:
    return f"Disk: allow {definition.machine.disk_gib:g} GiB."


def _describe_totals(definition: RunDefinition, costs: list[Cost | None], gpus: int) -> list[str]:
    known = [cost for cost in costs if cost]
    if len(known) < len(costs):
        return [
            f"Time: {definition.machine.duration}. Run with --pilot 16 first, and plan will give this host's hours.",
            _describe_disk(definition),
        ]
    seconds, size = sum(cost.seconds for cost in known), sum(cost.bytes for cost in known)
    return [
        f"Time: about {format_duration(seconds)}; {seconds * gpus / 3600:.1f} GPU hours.",
        f"Disk: about {size / 2**20:,.0f} MiB more for calls, results and adapters.",
    ]


def _describe_tokens(definition: RunDefinition, costs: list[Cost | None]) -> list[str]:
    lines, usage = [], definition.store.open_usage_log().get_usage()
    for role in definition.context.models.list_chat_roles():
        used = usage[role]["prompts"] + usage[role]["replies"]
        left = sum(cost.tokens.get(role, 0) for cost in costs if cost)
        if used:
            more = f"about {left:,.0f} more to come" if all(costs) else "a pilot would measure the rest"
            lines.append(f"Tokens of the {role}: {used:,} so far in {usage[role]['calls']:,} calls; {more}.")
    return lines or ["Tokens: none so far. After a pilot, plan gives them by role."]


def _describe_power(definition: RunDefinition, workflow: Workflow) -> list[str]:
    """Describe the power and the cost of each finding, if the expected results are true."""
    expected, attacks = (
        load_expected(definition.profile.name),
        [attack.value.name for attack in definition.components.attacks],
    )
    arms = [arm for arm in ("future", *CLAIMS.values()) if arm in ("base", *definition.experiment.arms)]
    cells = expected.cells if expected else {}
    if not attacks or "future" not in arms or not all(f"{arm}.asr.{name}" in cells for arm in arms for name in attacks):
        return ["Power: unknown, since there are no expected levels for these arms and attacks."]
    from turnahead.results.power import Design, estimate_power

    rates = {arm: {name: cells[f"{arm}.asr.{name}"].value for name in attacks} for arm in arms}
    design = Design(
        list_analysis_sizes(definition), definition.experiment.attacks.repeats, definition.experiment.looks.repeats
    )
    interim = next((stage for stage in workflow.stages if isinstance(stage, RunInterimAttacks)), None)
    timing = interim and definition.store.load_timing(interim.name)
    how, calls = (
        ("about", timing["calls"])
        if timing
        else ("at most", interim.get_max_calls(definition.context) if interim else 0)
    )
    lines = [f"Power, if the truth is as expected. {LEVELS}: the first {design.looks[0]:,} goals settle that."]
    for claim, against in CLAIMS.items():
        if against not in rates:
            continue
        if sum(rates["future"].values()) >= sum(rates[against].values()):
            lines.append(f"{claim}: that is not expected to hold here.")
            continue
        result = estimate_power(rates[against], rates["future"], design)
        cost = "no additional goal"
        if result.additional_goal_count:
            goal_count = result.additional_goal_count
            cost = f"about {goal_count:,} additional goals, and {how} {goal_count * calls:,.0f} calls"
        if result.additional_goal_count and timing:
            cost += f" in {format_duration(result.additional_goal_count * timing['seconds'])}"
        lines.append(f"{claim}: {result.power:.0%} on {design.looks[-1]:,} goals. Nine times in ten takes {cost}.")
    if len(design.looks) > 1:
        lines.append("The interim analyses are counted above in full, and are taken only while an effect is open.")
    return lines
