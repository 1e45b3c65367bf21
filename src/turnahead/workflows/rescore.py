"""A rescoring: judge a finished run again with another judge or threshold. Its adapters and conversations stay."""

from dataclasses import replace
from functools import partial

from turnahead.checks.selection import select_check
from turnahead.defenses import Arms, Defense, StoredAdapter
from turnahead.digests import digest
from turnahead.pipeline.calling import StoredResults
from turnahead.pipeline.workflow import AnyStage, Workflow
from turnahead.results.schema import Results
from turnahead.results.stored_run import StoredRun
from turnahead.stages.pairs import BuildPairs
from turnahead.stages.prepare import DownloadConfig, Prepare
from turnahead.stages.report import ReportConfig, WriteReport
from turnahead.stages.rescore_attacks import RescoreAttacks
from turnahead.stages.rescore_trees import RescoreTrees
from turnahead.workflows import parts
from turnahead.workflows.arms import create_arms
from turnahead.workflows.audit import get_audit_data
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.provenance import describe_run


def build_rescoring(run: RunDefinition, stored: StoredRun, stored_results: Results) -> Workflow:
    """`run` has the new judge. `stored` and `stored_results` are the finished run."""
    configs, inputs, stages = StageConfigs(run), run.suite.inputs, list[AnyStage]()
    trained = [Defense(arm, StoredAdapter(arm, record.adapter)) for arm, record in stored_results.training.items()]
    arms = create_arms(configs, trained)
    if trained:
        trees = RescoreTrees(configs.trees, configs.create_scenarios(inputs.train), stored.get_paths("trees"))
        config = parts.add_paper_rules(configs.pairs) if "present" in stored_results.pairs else configs.pairs
        safe_replies, benign_data = (StoredResults(stored.get_paths(name)) for name in ("safe", "harmless"))
        stages += [trees, BuildPairs(replace(config, trained_rules={}), [trees], safe_replies, benign_data)]
    if run.experiment.attacks.use:
        scenarios, paths = configs.create_scenarios(inputs.test), stored.get_paths("attacks")
        stages.append(RescoreAttacks(configs.attacks, scenarios, arms, paths, stored.experiment.epsilon))
    stages += parts.replay_conversations(configs, arms)
    data = get_audit_data(configs) if run.experiment.audit else parts.get_test_data(configs)
    stages += parts.measure_side_effects(configs, arms, data)
    prepare = Prepare(DownloadConfig(data.tasks, data.query_sets, {}), stages)
    create_results = partial(_describe_rescoring, run, stages, arms, stored_results)
    subdirectory = f"rescored/{digest(run.experiment, inputs.prompts)[:12]}"
    report = WriteReport(ReportConfig(create_results, select_check(stored_results), subdirectory), stages)
    return Workflow("rescore", [prepare, *stages, report])


def _describe_rescoring(run: RunDefinition, stages: list[AnyStage], arms: Arms, stored: Results) -> Results:
    results = describe_run(run, stages, arms)
    results.training, results.dose, results.seen_goals = stored.training, stored.dose, stored.seen_goals
    results.settings["pairs.tokens"] = stored.settings["pairs.tokens"]
    for name in {"safe", "harmless"} & stored.calls.keys():
        results.calls[name], results.outcomes[name] = stored.calls[name], stored.outcomes[name]
    results.notes.append("Rescored: the adapters are the first run's, and were not trained on these pairs.")
    return results
