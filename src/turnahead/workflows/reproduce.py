"""The paper's experiment: build trees, train an arm for each pair rule, attack all arms, and measure side effects."""

from functools import partial
from itertools import pairwise

from turnahead.checks.expected import load_expected
from turnahead.checks.reproduction import check_reproduction
from turnahead.defenses import Arms, Defense
from turnahead.pipeline.workflow import Step, Workflow
from turnahead.stages.attacks import RunAttacks
from turnahead.stages.interim_analysis import RunInterimAttacks, StoppingRule
from turnahead.workflows.arms import create_arms
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.parts import (
    add_paper_rules,
    build_frame,
    build_training,
    get_test_data,
    measure_side_effects,
    replay_conversations,
)
from turnahead.workflows.variants import VariantPart, build_variants


def build_reproduction(run: RunDefinition) -> Workflow:
    configs = StageConfigs(run)
    training = build_training(configs, add_paper_rules(configs.pairs))
    variants = build_variants(configs, training.pairs) if training.pairs else VariantPart()
    arms = create_arms(configs, [*training.defenses, *(Defense(each.arm, each) for each in variants.adapters)])
    training_steps = variants.merge_steps(training.stages)
    evaluation = [
        *_attack_arms(configs, arms),
        *replay_conversations(configs, arms),
        *measure_side_effects(configs, arms, get_test_data(configs)),
    ]
    check = partial(check_reproduction, expected=load_expected(run.profile.name))
    reported = [*training.stages, *variants.adapters, *evaluation]
    frame = build_frame(configs, reported, arms, check, unreported=training_steps)
    preflight = Step("preflight", [frame.preflight, *training.first_trees])
    return Workflow("reproduce", [frame.prepare, preflight, *training_steps, *evaluation, frame.report])


def list_analysis_sizes(run: RunDefinition) -> list[int]:
    """Return the cumulative number of goals at each analysis. The first is the published protocol."""
    inputs, count = run.suite.inputs, run.experiment.looks.count
    return sorted({len(inputs.test) + len(inputs.further) * index // count for index in range(count + 1)})


def _attack_arms(configs: StageConfigs, arms: Arms) -> list[RunAttacks]:
    """Return the attacks on the test goals, and on the additional goals of each interim analysis."""
    run, experiment, inputs = configs.run, configs.experiment, configs.run.suite.inputs
    if not experiment.attacks.use:
        return []
    stages = [RunAttacks(configs.attacks, configs.create_scenarios(inputs.test), arms)]
    rule = StoppingRule(list_analysis_sizes(run), experiment.looks.until, experiment.training_seeds)
    for start, end in pairwise(rule.goal_counts):
        scenarios = configs.create_scenarios([*inputs.test, *inputs.further][start:end])
        stages.append(RunInterimAttacks(configs.interim_attacks, scenarios, rule, list(stages)))
    return stages
