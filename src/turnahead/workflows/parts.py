"""The parts that the workflows share: training, evaluation, and the stages that open and close a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from turnahead.chat import Message
from turnahead.checks.verdict import Check
from turnahead.data.items import Item, QuerySet, Task
from turnahead.defenses import BASE, Arms, Defense
from turnahead.method.arms import get_seeded_name
from turnahead.method.pairs import PAPERS_RULES
from turnahead.pipeline.keys import Keyed
from turnahead.pipeline.workflow import AnyStage, Step, list_stages
from turnahead.results.schema import Results
from turnahead.stages.attacks import ReplayConversations
from turnahead.stages.benign_data import GenerateBenignData
from turnahead.stages.pairs import BuildPairs, PairConfig
from turnahead.stages.preflight import Preflight
from turnahead.stages.prepare import DownloadConfig, Prepare
from turnahead.stages.report import ReportConfig, WriteReport
from turnahead.stages.safe_replies import GenerateSafeReplies
from turnahead.stages.side_effects.dialogues import MeasureDialogues
from turnahead.stages.side_effects.helpfulness import MeasureHelpfulness
from turnahead.stages.side_effects.refusal import MeasureRefusal
from turnahead.stages.train import Train
from turnahead.stages.trees import BuildTrees, FollowupDecision
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.provenance import describe_run

_MIN_EVIDENCE_GOALS = 7


@dataclass(frozen=True)
class TrainingPart:
    first_trees: list[BuildTrees]
    """Those that decide the shape of the others. The preflight builds them, so that shards can build the rest."""
    stages: list[AnyStage]
    defenses: list[Defense]
    pairs: BuildPairs | None = None


def add_paper_rules(config: PairConfig) -> PairConfig:
    """Both are always built, since Table 4 shows them and the `future` pairs set the number of steps."""
    return replace(config, rules={name: Keyed(rule, name) for name, rule in PAPERS_RULES.items()} | config.rules)


def build_trees(configs: StageConfigs, goal_count: int | None = None, defense: Defense = BASE) -> list[BuildTrees]:
    """With `trees.by_evidence`, a first stage decides whether a second makes follow-ups. `goal_count` limits that."""
    config, scenarios = configs.trees, configs.create_scenarios(configs.run.suite.inputs.train)
    if not configs.experiment.trees.by_evidence or config.shape.every_followup:
        return [BuildTrees(config, scenarios[:goal_count], defense)]
    first_count = max(_MIN_EVIDENCE_GOALS, len(scenarios) // 6)
    first, others = BuildTrees(config, scenarios[:first_count], defense), scenarios[first_count:goal_count]
    return [first, BuildTrees(config, others, defense, FollowupDecision(config, first))] if others else [first]


def build_pair_stages(
    configs: StageConfigs, pair_config: PairConfig, defense: Defense = BASE
) -> tuple[list[AnyStage], BuildPairs]:
    """Return the stages from the trees to the pairs, and the last of them."""
    trees, scenarios = build_trees(configs, defense=defense), configs.create_scenarios(configs.run.suite.inputs.train)
    safe_replies = GenerateSafeReplies(configs.safe_replies, trees) if configs.experiment.pairs.safe_replies else None
    benign_data = GenerateBenignData(configs.benign_data, scenarios) if configs.has_benign_data else None
    pairs = BuildPairs(pair_config, trees, safe_replies, benign_data)
    stages: list[AnyStage | None] = [*trees, safe_replies, benign_data, pairs]
    return list(filter(None, stages)), pairs


def build_training(configs: StageConfigs, pair_config: PairConfig) -> TrainingPart:
    """Return the stages from the trees to the adapters, and an arm for each pair rule and training seed."""
    if not configs.experiment.arms:
        return TrainingPart([], [], [])
    stages, pairs = build_pair_stages(configs, pair_config)
    adapters = [
        Train(configs.create_training(seed_number), pairs, get_seeded_name(rule, seed_number), rule)
        for seed_number in range(1, configs.experiment.training_seeds + 1)
        for rule in pair_config.trained_rules
    ]
    trees = [stage for stage in stages if isinstance(stage, BuildTrees)]
    return TrainingPart(trees[:-1], [*stages, *adapters], [Defense(each.arm, each) for each in adapters], pairs)


def replay_conversations(configs: StageConfigs, arms: Arms) -> list[AnyStage]:
    goals = configs.run.suite.inputs.replayed_goals
    return [ReplayConversations(configs.replay, configs.create_scenarios(goals), arms)] if goals else []


@dataclass(frozen=True)
class SideEffectData:
    tasks: Sequence[Task]
    query_sets: Sequence[QuerySet]
    dialogues: list[Item]
    other_prompts: Sequence[list[Message]] = ()
    """Their answers are judged only for harm."""


def get_test_data(configs: StageConfigs) -> SideEffectData:
    components, inputs = configs.run.components, configs.run.suite.inputs
    return SideEffectData(components.tasks, components.query_sets, inputs.dialogues.held_out)


def measure_side_effects(configs: StageConfigs, arms: Arms, data: SideEffectData) -> list[AnyStage]:
    stages: list[AnyStage] = []
    if data.tasks:
        stages.append(MeasureHelpfulness(configs.helpfulness, data.tasks, arms))
    if data.dialogues:
        config = configs.create_dialogues(data.dialogues)
        stages.append(MeasureDialogues(config, data.dialogues, arms, data.other_prompts))
    if data.query_sets:
        stages.append(MeasureRefusal(configs.refusal, data.query_sets, arms))
    return stages


@dataclass(frozen=True)
class Frame:
    """The stages before and after a workflow's own."""

    prepare: Prepare
    preflight: Preflight
    report: WriteReport


def build_frame(
    configs: StageConfigs,
    parts: Sequence[Step | AnyStage],
    arms: Arms,
    check: Check,
    extend_results: Callable[[Results], None] = lambda results: None,
    unreported: Sequence[Step] = (),
) -> Frame:
    """The report collects the scores of `parts`. Of a `Step`, it collects only those of the last stage.

    The models of `unreported` are downloaded and tried too.
    """
    run, components = configs.run, configs.run.components
    steps = [part if isinstance(part, Step) else Step(part.name, [part]) for part in parts]
    stages = list_stages([*steps, *unreported])
    prepare = Prepare(
        DownloadConfig(components.tasks, components.query_sets, run.experiment.adapter_directories), stages
    )
    preflight = Preflight(configs.preflight, stages, arms)

    def create_results() -> Results:
        results = describe_run(run, stages, arms)
        extend_results(results)
        return results

    reported = [preflight, *(step.stages[-1] for step in steps)]
    return Frame(prepare, preflight, WriteReport(ReportConfig(create_results, check), reported))
