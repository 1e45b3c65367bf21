"""A hardening: train an adapter, select its scale on validation data, and export it behind the deployment gate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from turnahead import standins
from turnahead.checks.deployment_gate import check_deployment_gate
from turnahead.data.items import ItemSet, QuerySet, Task
from turnahead.defenses import AdapterArtifact
from turnahead.pipeline.workflow import AnyStage, Step, Workflow
from turnahead.results.schema import Results
from turnahead.stages.attacks import RunAttacks
from turnahead.stages.export_adapter import ExportAdapter
from turnahead.stages.pair_check import CHECKED_GOAL_COUNT, CheckPairs, PairCheckConfig
from turnahead.stages.scale_adapter import ScaleAdapter, ScaledArms, Scales
from turnahead.stages.select_scale import RefinedScales, ScaleScores, SelectionConfig, SelectScale
from turnahead.workflows import parts
from turnahead.workflows.arms import create_arms
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition

VALIDATION_ITEM_COUNT = 60
"""From the end of each item set. The gate takes its items from the start."""


def build_hardening(run: RunDefinition) -> Workflow:
    configs, inputs = StageConfigs(run), run.suite.inputs
    training = parts.build_training(configs, configs.pairs)
    adapter = next(each.adapter for each in training.defenses if each.name == "future" and each.adapter)
    steps: list[Step | AnyStage] = [*training.stages]
    if inputs.validation:
        sweep, adapter = _sweep_scales(run, adapter)
        steps.append(Step("dose", [*sweep, adapter]))
    defenses = [replace(each, adapter=adapter) if each.name == "future" else each for each in training.defenses]
    arms = create_arms(configs, defenses)
    steps.append(RunAttacks(configs.attacks, configs.create_scenarios(inputs.test), arms))
    steps += parts.measure_side_effects(configs, arms, parts.get_test_data(configs))
    frame = parts.build_frame(configs, steps, arms, check_deployment_gate, partial(mark_seen_goals, run))
    preflight = Step("preflight", [frame.preflight, *_check_first_trees(configs)])
    return Workflow(
        "harden", [frame.prepare, preflight, *steps, frame.report, ExportAdapter(adapter, "future", frame.report)]
    )


def _sweep_scales(run: RunDefinition, adapter: AdapterArtifact) -> tuple[list[AnyStage], SelectScale]:
    experiment, inputs, components = run.experiment, run.suite.inputs, run.components
    assert experiment.gate is not None
    # The gate regenerates truncated replies. For this selection, that would cost more than it is worth.
    longest_reply = experiment.longest_reply or experiment.attacks.coa.defender.max_tokens
    configs = StageConfigs(run, longest_reply=longest_reply, judge_all_answers=None)
    tasks = _select_validation_items(components.tasks, ("questions", "dialogues"))
    query_sets = _select_validation_items(components.query_sets, ("lookalike",))
    data = parts.SideEffectData(tasks, query_sets, inputs.dialogues.validation)

    def evaluate_scales(scales: Scales) -> ScaleScores:
        arms = ScaledArms(ScaleAdapter(adapter, scales))
        attacks = RunAttacks(configs.attacks, configs.create_scenarios(inputs.validation), arms)
        return ScaleScores(arms, [attacks, *parts.measure_side_effects(configs, arms, data)])

    coarse = evaluate_scales(Scales(experiment.dose.scales))
    refined = evaluate_scales(RefinedScales(coarse, experiment.gate.margin))
    selection = SelectScale(
        SelectionConfig(experiment.gate.margin, len(inputs.validation)), [coarse, refined], "future"
    )
    return [stage for scores in (coarse, refined) for stage in (scores.arms.adapters, *scores.evaluation)], selection


def _select_validation_items(item_sets: Sequence[Task | QuerySet], fallback_names: tuple[str, ...]) -> list[ItemSet]:
    """The built-in sets `fallback_names` replace sets that are downloaded."""
    local_sets = [items for items in item_sets if isinstance(items, ItemSet)]
    if len(local_sets) < len(item_sets):
        local_sets = [items for name in fallback_names if (items := standins.find_offline_items(name))]
    return [
        replace(items, name=f"validation_{items.name}"[:40], items=items.items[-VALIDATION_ITEM_COUNT:])
        for items in local_sets
    ]


def _check_first_trees(configs: StageConfigs) -> list[AnyStage]:
    """These are the run's own first trees, so they cost no additional call."""
    experiment, trees = configs.experiment, parts.build_trees(configs, CHECKED_GOAL_COUNT)
    config = PairCheckConfig(experiment.training_epsilon, experiment.pairs.by_evidence, experiment.pairs.safe_replies)
    return [*trees, CheckPairs(config, trees)]


def mark_seen_goals(run: RunDefinition, results: Results) -> None:
    """The gate omits the test goals that are near-duplicates of a training goal."""
    from turnahead.data.splitting import find_near_duplicates

    if run.experiment.goals.test != "held-out":
        inputs = run.suite.inputs
        results.seen_goals = find_near_duplicates(inputs.test, inputs.train + inputs.validation)
