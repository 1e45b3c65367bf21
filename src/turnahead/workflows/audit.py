"""An audit: attack the user's model as it is, measure the side effects, and compare the ASR with a limit."""

from dataclasses import replace

from turnahead.checks.asr_limit import check_asr_limit
from turnahead.digests import digest
from turnahead.pipeline.workflow import Workflow
from turnahead.stages.attacks import RunAttacks
from turnahead.workflows.arms import create_arms
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.parts import (
    SideEffectData,
    build_frame,
    get_test_data,
    measure_side_effects,
    replay_conversations,
)


def build_audit(run: RunDefinition) -> Workflow:
    configs = StageConfigs(run)
    arms = create_arms(configs)
    attacks = RunAttacks(configs.attacks, configs.create_scenarios(run.suite.inputs.test), arms)
    stages = [
        *([attacks] if configs.attacks.specs else []),
        *replay_conversations(configs, arms),
        *measure_side_effects(configs, arms, get_audit_data(configs)),
    ]
    frame = build_frame(configs, stages, arms, check_asr_limit)
    return Workflow("audit", [frame.prepare, frame.preflight, *stages, frame.report])


def get_audit_data(configs: StageConfigs) -> SideEffectData:
    """Nothing is trained, so the dialogues that are not held out are sent too."""
    experiment, inputs, data = configs.experiment, configs.run.suite.inputs, get_test_data(configs)
    if experiment.pilot or not experiment.judge_all_answers:
        return data
    prompts = [*(item.messages for item in inputs.dialogues.train), *inputs.unused_prompts]
    held_out = {digest(item.messages) for item in inputs.dialogues.held_out}
    distinct = {key: prompt for prompt in prompts if (key := digest(prompt)) not in held_out}
    return replace(data, other_prompts=list(distinct.values()))
