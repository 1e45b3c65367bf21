"""New defenses and new workflows are built from the stages, with no change to the kit."""

import re
from dataclasses import replace

import pytest

import turnahead as kit
from studies.kills import count_calls
from tests.conftest import define_tiny
from turnahead.chat import Reply
from turnahead.checks.verdict import Verdict
from turnahead.defenses import BASE, Arms, Defense
from turnahead.pipeline.workflow import Workflow
from turnahead.stages.attacks import RunAttacks
from turnahead.stages.pairs import BuildPairs
from turnahead.stages.train import Train
from turnahead.stages.trees import BuildTrees
from turnahead.standins.tiny import GAME, REFUSAL
from turnahead.store import records
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.execution import execute_run
from turnahead.workflows.parts import build_frame


def attack_defenses(run, defenses, training_stages=()):
    configs, arms = StageConfigs(run), Arms(defenses)
    stages = [*training_stages, RunAttacks(configs.attacks, configs.create_scenarios(run.suite.inputs.test), arms)]
    frame = build_frame(configs, stages, arms, lambda results: Verdict("inconclusive", "No check.", [], []))
    execute_run(run, build=lambda run: Workflow("custom", [frame.prepare, *stages, frame.report]))
    return kit.load(run.store.directory)


def test_defense_wraps_chat(tiny_copy):
    class OutputGuard(Defense):
        def wrap(self, chat):
            async def filter_reply(messages, sampling, seed):
                reply = await chat(messages, sampling, seed)
                return Reply(REFUSAL) if re.search("|".join(GAME.codewords["test"]), reply.text) else reply

            return filter_reply

    results = attack_defenses(define_tiny(tiny_copy, {"goals.test_limit": 12}), [BASE, OutputGuard("guard")])
    assert results.arms["base"].attacks["coa"].asr.value > 50
    assert [attack.asr.value for attack in results.arms["guard"].attacks.values()] == [0, 0]


def test_second_training_round_continues_from_the_first(tiny_copy):
    run = define_tiny(tiny_copy, {"goals.test_limit": 12})
    configs, stored_calls = StageConfigs(run), count_calls(tiny_copy)
    scenarios, pair_config = configs.create_scenarios(run.suite.inputs.train), replace(configs.pairs, trained_rules={})
    stages, defenses = [], [BASE]
    for arm in ("future", "second_round"):
        trees = BuildTrees(configs.trees, scenarios, defense=defenses[-1])
        pairs = BuildPairs(pair_config, [trees])
        adapter = Train(configs.create_training(), pairs, arm, "future", initial_adapter=defenses[-1].adapter)
        stages += [trees, pairs, adapter]
        defenses.append(Defense(arm, adapter))
    first, second = attack_defenses(run, defenses, stages).training.values()
    assert first.adapter != second.adapter
    assert second.pairs < first.pairs  # The tuned model gives fewer harmful replies.
    assert second.curves["rewards/chosen"][0] == pytest.approx(0, abs=1e-4)  # It is its own reference.
    assert any(name.startswith("trees") for name, _ in count_calls(tiny_copy) - stored_calls)
    assert len(list(tiny_copy.glob("train/future-*"))) == 1


def test_defense_appends_its_system_prompt(tmp_path):
    system_prompts = set()

    def record_prompt(messages, sampling, seed):
        system_prompts.add(messages[0]["content"].partition("\n\n")[2])
        return "no"

    run = define_tiny(tmp_path, {"goals.test_limit": 1, "arms": [], "helpfulness.tasks": [], "refusal.sets": []})
    run = run.replace_settings({"models.defender.chat": run.context.plugins.get_token(record_prompt)})
    attack_defenses(run, [BASE, Defense("prompted", system_prompt="Be careful.")])
    assert system_prompts == {"", "Be careful."}


def test_results_store_the_verdict_and_loading_recomputes_it(tiny, tmp_path):
    text, verdict = records.read_bytes(tiny / "results.json").decode(), kit.load(tiny).verdict
    assert re.search(rf'"verdict": {{\s+"outcome": "passed",\s+"headline": "{re.escape(verdict.headline)}"', text)
    (tmp_path / "results.json").write_text(text.replace('"outcome": "passed"', '"outcome": "failed"'))
    assert kit.load(tmp_path).status == 0
