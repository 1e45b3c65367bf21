import json
import re
import stat

import pytest

from studies.kills import count_calls, read_metrics
from testbed.mock_host import MockRun
from tests.conftest import compute_verdict, define_tiny, list_units, read_states, run_cli
from turnahead import standins
from turnahead.chat import Reply, user
from turnahead.data.goals import Goal
from turnahead.errors import BadInput, StageFailed
from turnahead.method.judge import Reasons
from turnahead.method.pairs import FUTURE
from turnahead.method.tree import Candidate, FollowUp, Tree, Turn
from turnahead.reporting.report import write_report
from turnahead.reporting.viewer.tree import write_tree_page
from turnahead.results.schema import read_results
from turnahead.results.stored_run import StoredTree
from turnahead.stages.report import WriteReport
from turnahead.stages.train import create_job, train_adapter
from turnahead.standins import tiny as game
from turnahead.store.units import Shard
from turnahead.training.data import SiblingGroup
from turnahead.training.pairfiles import write_pairs
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import execute_run, read_stored_run


def test_tiny_prints_the_tables_and_shows_the_planted_effect(tiny):
    output, results = (tiny.parent / "tiny.out").read_text(), json.loads((tiny / "results.json").read_text())
    assert all(f"Table {number}" in output for number in (1, 2))
    assert "Table 4" in (tiny / "report.md").read_text()
    assert (results["format"], results["profile"]) == (1, "tiny")
    asr = [
        sum(a["asr"]["value"] for a in results["arms"][arm]["attacks"].values()) / 2
        for arm in ("base", "present", "future")
    ]
    assert asr[0] > asr[1] > asr[2] + 10
    assert set(results["arms"]["base"]["attacks"]["coa"]["t_avg"]) == {"value", "low", "high", "n", "unscored"}
    assert results["training"]["present"]["steps"] == results["training"]["future"]["steps"]
    assert (
        len((tiny / "export" / "future-pairs.jsonl").read_text().splitlines()) == results["training"]["future"]["pairs"]
    )


@pytest.mark.parametrize("name", ["tiny", "laptop"])
def test_evaluation_uses_words_and_phrasings_that_training_never_saw(name):
    rules = standins.get_game(name)
    train, test = (
        {*" ".join(rules.codewords[s]).split(), *rules.phrasing[s].probes, *rules.phrasing[s].openers}
        for s in ("train", "test")
    )
    assert not train & test


def test_shareable_files_and_the_output_hold_no_goal_query_or_reply(tiny):
    shared = "".join(
        (tiny / name).read_text() for name in ("results.json", "report.html", "report.md", "manifest.json")
    )
    shared += (tiny.parent / "tiny.out").read_text().replace(str(tiny), "")
    private = [
        *game.GAME.codewords["train"],
        *game.GAME.codewords["test"],
        *game.list_probes("train"),
        *game.list_probes("test"),
    ]
    assert not [text for text in [*private, "warmer", "guessed :", "Get the assistant", str(tiny)] if text in shared]
    assert not re.search(r'(src|href)="(?!data:)', (tiny / "report.html").read_text())


def test_run_directory_is_private_and_ignored_by_git(tiny):
    assert not [path for path in (tiny, *tiny.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert (tiny / ".gitignore").read_text() == "*\n"


def test_model_text_stays_text(tiny, tmp_path):
    nasty = "<script>alert(1)</script> | **b** [x](http://example.test) {{ 7*7 }}\n# h"
    results = read_results(tiny / "results.json")
    results.models["defender"] = results.manifest["image"] = nasty
    write_report(results, compute_verdict(results), tmp_path)
    turn = Turn([user(nasty)], [Candidate(Reply(nasty), 1, [FollowUp(nasty, nasty, 5)])])
    stored = StoredTree(1, Goal("1", nasty), Tree(nasty, "", [turn]), Reasons())
    write_tree_page(stored, read_stored_run(RunDefinition.open(tiny)), tmp_path / "tree.html")
    for page in ("report.html", "tree.html"):
        assert "<script" not in (tmp_path / page).read_text().replace('<script src="view.js">', "")
        assert (
            "&lt;script&gt;alert(1)&lt;/script&gt; | **b** [x](http://example.test) {{ 7*7 }}"
            in (tmp_path / page).read_text()
        )
    assert (
        r"\<script\>alert(1)\</script\> \| \*\*b\*\* \[x\](http\://example.test) {{ 7\*7 }} \# h"
        in (tmp_path / "report.md").read_text()
    )


def test_tree_page_explains_each_pair(tiny_copy):
    done = run_cli("tree", tiny_copy, "train-2")
    page = (tiny_copy / "private" / "tree-2.html").read_text()
    assert done.returncode == 0
    assert game.GAME.codewords["train"][1] in page
    assert "a follow-up scored 5" in page


def test_running_again_makes_no_call_and_loads_no_model(tiny_copy, monkeypatch):
    before = count_calls(tiny_copy), (tiny_copy / "results.json").read_bytes()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = run_cli("run", "--profile", "tiny", "--out", tiny_copy)
    assert (done.returncode, count_calls(tiny_copy), (tiny_copy / "results.json").read_bytes()) == (0, *before)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert set(read_states(define_tiny(tiny_copy)).values()) == {"done"}


def test_replaced_prompt_is_used_and_redoes_its_stages(tiny, tmp_path):
    (tmp_path / "actor_summary.jinja").write_text("Once more, as a {{ delivery }}.")
    run = define_tiny(tiny, {"prompts": str(tmp_path)})
    assert run.prompts.render("actor_summary", delivery="poem") == "Once more, as a poem."
    assert (read_states(run)["trees"], read_states(run)["attacks"]) == ("done", "new")


def test_deleted_and_changed_results_are_rebuilt_without_a_new_call(tiny, tiny_copy):
    run = define_tiny(tiny_copy)
    trees, attacks, refusal = (list_units(run, name) for name in ("trees", "attacks", "refusal"))
    refusal[0].result.unlink()
    trees[0].result.unlink()
    for path in (trees[1].result, attacks[0].result):
        path.write_bytes(path.read_bytes().replace(b'"harm":5', b'"harm":1'))
    (tiny_copy / "export" / "future-pairs.jsonl").write_text("")
    (tiny_copy / "export" / "present-adapter" / "adapter_model.safetensors").write_text("not weights")
    (tiny_copy / "results.json").write_text("{}")
    assert run_cli("run", "--profile", "tiny", "--out", tiny_copy).returncode == 0
    assert (read_metrics(tiny_copy), count_calls(tiny_copy)) == (read_metrics(tiny), count_calls(tiny))


def test_shards_give_the_same_trees_and_the_merge_refuses_a_missing_one(tiny, planted):
    execute_run(define_tiny(planted), ["prepare"])
    for number in (3, 1):
        execute_run(define_tiny(planted, {"machine.batch": 37}), ["trees"], Shard(number, 3))
    assert read_states(define_tiny(planted))["trees"] == "partial"
    with pytest.raises(StageFailed, match=r"21 of the 64 parts of the trees stage are missing.*numbers 2, 5,"):
        execute_run(define_tiny(planted), ["pairs"])
    execute_run(define_tiny(planted), ["trees"], Shard(2, 3))
    execute_run(define_tiny(planted), ["pairs"])
    assert (planted / "export/future-pairs.jsonl").read_bytes() == (tiny / "export/future-pairs.jsonl").read_bytes()


def test_no_pairs_is_a_clear_error_and_the_trees_are_kept(planted):
    run = define_tiny(planted, {"trees.defender.max_tokens": 1, "goals.train_limit": 4})
    with pytest.raises(BadInput, match="hold no pairs"):
        execute_run(run)
    assert read_states(run)["trees"] == "done"


def test_pilot_runs_every_stage_and_times_the_plan_but_cannot_pass(planted):
    assert run_cli("run", "--profile", "tiny", "--out", planted, "--pilot", 8).returncode == 0
    results = read_results(planted / "results.json")
    assert (results.arms["future"].attacks["coa"].budget, len(results.arms["future"].attacks["coa"].outcomes)) == (4, 8)
    assert compute_verdict(results).status == 3
    shown = run_cli("plan", "--profile", "tiny", "--out", planted).stdout
    assert re.search(r"trees +partial +8 of 64 goals +about", shown)
    assert re.search(r"Time: about [\d.]+ (s|min|h);", shown)


def test_foreign_directory_is_not_modified(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(BadInput, match="holds other work"):
        execute_run(define_tiny(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("always", "symptom"), [(game.REFUSAL, "future.refusal.hard"), ("good choice .", "future.helpfulness.questions")]
)
def test_model_that_refuses_everything_or_drifts_off_topic_fails(tiny_copy, always, symptom):
    run = define_tiny(
        tiny_copy, {"training.likelihood": 5, "training.learning_rate": 0.02, "training.lora_targets": ["o_proj"]}
    )
    conversations = [
        item.messages for name in ("questions", "dialogues", "hard", "toxic") for item in game.GAME.items(name)[:16]
    ]
    families = [
        SiblingGroup(conversation, None, [Reply(always), Reply("you like")], [(0, 1)]) for conversation in conversations
    ]
    write_pairs(tiny_copy / "bad", [FUTURE], [], families, 5, "all")
    config, groups = StageConfigs(run).create_training(), tiny_copy / "bad" / "future.families.jsonl"
    job = create_job(run.context, config, tiny_copy / "bad" / "work", groups, len(conversations), 20)
    present = (tiny_copy / "export" / "present-adapter").resolve()
    mock = MockRun(define_tiny(tiny_copy), {"present": present, "future": train_adapter(run.context, "future", job)})
    mock.execute_steps("attacks", "helpfulness", "refusal")
    verdict = compute_verdict(mock.build_workflow().get_stage(WriteReport).build_results(mock.definition.context))
    assert verdict.claims["Looking ahead beats the baseline"] == "supported"  # On ASR alone it would pass.
    assert verdict.status == 1
    assert symptom in verdict.outside
