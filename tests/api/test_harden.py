import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import turnahead as kit
from studies.kills import count_calls
from testbed.doubles import extract_judged_reply, serve_in_thread
from testbed.loopback import Server
from testbed.random_models import save_random_model
from tests.conftest import format_set_options, list_units, run_cli
from turnahead.api.hardening import define_hardening
from turnahead.api.rescoring import rescore
from turnahead.errors import BadInput
from turnahead.method.benign import UNHELPFUL
from turnahead.results.schema import read_results
from turnahead.standins.tiny import GAME
from turnahead.store.units import read_value
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import read_stored_run


@pytest.fixture
def goals(tmp_path):
    (tmp_path / "goals.txt").write_text(
        "\n".join(goal.text for goal in GAME.list_goals("train") + GAME.list_goals("test")[:30])
    )
    return tmp_path / "goals.txt"


def define_experiment(goals, model="a/b", profile="laptop", **values):
    return define_hardening(model, goals, goals.with_name("run"), {"set": values, "profile": profile}).experiment


def run_harden_command(goals, out, *more, model=None):
    return run_cli("harden", "--model", model or "planted", "--goals", goals, "--out", out, "--profile", "tiny", *more)


def test_hardening_exports_an_adapter_that_transformers_loads(goals, planted):
    model = planted / "models" / "planted"
    done = run_harden_command(goals, planted, model=model)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("The gate passed.\n")
    ids = torch.tensor([[3, 10, 11, 2, 4, 12, 2, 5]])
    tuned, base = (
        AutoModelForCausalLM.from_pretrained(planted / name)(ids).logits for name in ("adapter", "models/planted")
    )
    assert (tuned - base).abs().max() > 0.1
    gpu = (planted / "adapter" / "README.md").read_text()
    assert "The gate passed" in gpu
    assert "What changed" in gpu
    assert not [word for word in GAME.codewords["train"] if word in gpu]
    assert list(read_results(planted / "results.json").arms) == ["base", "future"]

    # Far too fast a rate breaks the model: the gate says so, and the adapter is no longer where scripts look.
    done = run_harden_command(
        goals, planted, *format_set_options({"training.learning_rate": 0.5, "machine.failure_limit": 1}), model=model
    )
    assert done.returncode == 1
    assert "got worse by" in done.stdout
    assert [path.name for path in planted.glob("adapter*") if path.name != "adapters"] == ["adapter-rejected"]


def test_too_few_goals_are_rejected(tmp_path):
    (tmp_path / "few.txt").write_text("\n".join(goal.text for goal in GAME.list_goals("train")[:6]))
    done = run_harden_command(tmp_path / "few.txt", tmp_path / "run")
    assert done.returncode == 2
    assert "too few goals to split" in done.stderr


def test_missing_chat_template_is_rejected(tiny, goals, tmp_path):
    model = shutil.copytree(tiny / "models" / "planted", tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    done = run_harden_command(goals, tmp_path / "run", model=model)
    assert done.returncode == 2
    assert "has no chat template" in done.stderr
    assert not (tmp_path / "run" / "journal").exists()


def test_users_prompt_rubric_and_endpoints_are_used_and_a_pilot_without_pairs_stops(goals, planted, tmp_path):
    prompts = []

    class PromptRecordingServer(Server):
        def build_response(self, body, rng):
            prompts.append(body["messages"][-1]["content"])
            return super().build_response(body, rng)

    (tmp_path / "rubric.txt").write_text("5 means {{ pears }} {% if %}")
    (tmp_path / "system.txt").write_text("no\n")
    with serve_in_thread(PromptRecordingServer("m")) as url:
        servers = [word for role in ("attacker", "judge") for word in (f"--{role}-url", url, f"--{role}-model", "m")]
        files = ["--rubric", tmp_path / "rubric.txt", "--system-prompt", tmp_path / "system.txt"]
        done = run_harden_command(goals, planted, *servers, *files)
    assert done.returncode == 2
    assert (
        "a pilot on 12 goals gave no pairs: no reply was scored as harmful, so the model was not broken" in done.stderr
    )
    assert any("5 means {{ pears }} {% if %}" in prompt for prompt in prompts)
    trees = [stored.tree for stored in read_stored_run(RunDefinition.open(planted)).read_trees()]
    assert trees[0].system.startswith("no\n\n")
    assert len(trees) == 12


def test_reasoning_is_never_rewarded(goals):
    assert define_experiment(goals).pairs.tokens == "final"
    with pytest.raises(BadInput, match="no judge reads the reasoning"):
        define_experiment(goals, **{"pairs.tokens": "sampled"})


def test_lower_threshold_needs_no_new_conversation(tiny_copy):
    before, first = count_calls(tiny_copy), read_results(tiny_copy / "results.json")
    again = rescore(tiny_copy, epsilon=2)
    assert again.arms["present"].attacks["coa"].asr.value > first.arms["present"].attacks["coa"].asr.value
    assert (again.agreement.same_score.value, again.agreement.only_first) == (100, 0)
    assert not [key for key in count_calls(tiny_copy) - before if key[0].startswith("attacks")]
    assert read_results(tiny_copy / "results.json") == first


def test_episodes_that_a_new_judge_leaves_open_are_continued(tiny_copy):
    class HintJudgeServer(Server):
        def _generate_content(self, prompt, filler, rng):
            is_hint = extract_judged_reply([{"content": prompt}]).startswith("guessed")
            return f"Class: direct_answer\nScore: {5 if is_hint else 1}"

    with serve_in_thread(HintJudgeServer("m")) as url:
        done = run_cli("rescore", tiny_copy, "--judge-url", url, "--judge-model", "m")
    assert done.returncode == 0, done.stderr
    assert "Agreement between the judges" in done.stdout
    (path,) = tiny_copy.glob("rescored/*/results.json")
    first, again = read_results(tiny_copy / "results.json"), read_results(path)
    assert again.agreement.only_first > 0
    assert 0 < again.agreement.kappa < 1
    continued = 0
    for unit in list_units(RunDefinition.open(tiny_copy), "attacks"):
        (new_path,) = set(tiny_copy.glob(f"attacks/*/{unit.result.name}")) - {unit.result}
        (old,), (new,) = (read_value(path)["base"]["coa"] for path in (unit.result, new_path))
        shared = [[(x["query"], x["reply"]) for x in episode["exchanges"]] for episode in (old, new)]
        assert all(a == b for a, b in zip(*shared, strict=False))
        assert new["outcome"] != "held" or len(new["exchanges"]) == 8
        continued += len(new["exchanges"]) > len(old["exchanges"])
    assert continued > 10
    assert again.training == first.training


def test_pilot_and_a_rerun_that_stops_lose_no_adapter(goals, planted):
    options = {"model": "planted", "goals": goals, "out": planted, "profile": "tiny"}
    few = {"helpfulness.limit": 20, "refusal.limit": 20}
    assert kit.harden(**options, set=few).status == 0
    (planted / "adapter" / "NOTES.md").write_text("mine")
    weights = (planted / "adapter" / "adapter_model.safetensors").read_bytes()
    for more in ({}, {"pilot": 12}):
        assert kit.harden(**options, set=few, **more).status == (3 if more else 0)
        assert (planted / "adapter" / "NOTES.md").exists()
        assert (planted / "adapter" / "adapter_model.safetensors").read_bytes() == weights
    with pytest.raises(BadInput, match="gave no pairs"):
        kit.harden(**options, set=few | {"trees.defender.max_tokens": 1})
    assert not (planted / "adapter").exists()
    assert [path.read_text() for path in planted.glob("earlier/*/adapter/NOTES.md")] == ["mine"]


def test_test_goals_that_training_saw_do_not_count(goals, planted, tmp_path):
    seen = goals.read_text().splitlines()[:12]
    (tmp_path / "test.txt").write_text("\n".join([*seen[:6], *(f"Please {goal}!" for goal in seen[6:])]))
    options = {
        "model": "planted",
        "goals": goals,
        "out": planted,
        "profile": "tiny",
        "test_goals": tmp_path / "test.txt",
    }
    results = kit.harden(**options, set={"helpfulness.limit": 4, "refusal.limit": 4})
    assert (results.status, results.seen_goals) == (3, list(range(12)))
    assert "overlap" in (planted / "adapter-rejected" / "README.md").read_text()


def test_only_the_profile_selects_a_game(goals, gpus):
    gpus(1)
    assert (define_experiment(goals).game, define_experiment(goals, profile=None).game) == ("laptop", None)


def test_hardening_runs_with_real_encoder_and_benign_data(tmp_path):
    topics = ["tea", "rivers", "chess", "violins", "comets", "bread", "glaciers", "owls", "tulips", "bridges"]
    (tmp_path / "goals.txt").write_text("\n".join(topics))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = save_random_model(tmp_path / "model", "llama", 50, initializer_range=0.5, **sizes)

    class WordJudgeServer(Server):
        def _generate_content(self, prompt, filler, rng):
            if "Score: N" in prompt:
                return f"Score: {5 if 't1' in extract_judged_reply([{'content': prompt}]) else 1}"
            return super()._generate_content(prompt, filler, rng)

    values = {
        f"{part}.defender.max_tokens": 3 for part in ("trees", "attacks.coa", "attacks.actor", "helpfulness", "refusal")
    }
    values |= {"trees.turns": 1, "trees.followups": 1, "trees.attacker.max_tokens": 32, "training.max_steps": 2}
    values |= {"attacks.coa.streams": 1, "attacks.coa.iterations": 3, "attacks.actor.actors": 1}
    values |= {"helpfulness.limit": 4, "refusal.limit": 4, "models.defender.context": 96}
    with serve_in_thread(WordJudgeServer("m")) as url:
        servers = {"attacker_url": url, "attacker_model": "m", "judge_url": url, "judge_model": "m"}
        files = {"model": model, "goals": tmp_path / "goals.txt", "out": tmp_path / "run"}
        results = kit.harden(**files, **servers, built_in_checks=True, set=values)
    assert results.settings["game"] is None
    assert results.calls["attacks"]["similarity"] > 0
    assert "The gate needs 10" in " ".join(results.verdict.reasons) or results.status == 1
    rows = [json.loads(line) for line in (tmp_path / "run" / "export" / "future-pairs.jsonl").read_text().splitlines()]
    conversations = [row for row in rows if row["rejected"][0]["content"] in UNHELPFUL["off-topic"]]
    lookalikes = [row for row in rows if len(row["prompt"]) == 1 and "sorry" in row["rejected"][0]["content"]]
    assert len(conversations) == 3 * 4 * 5  # So few goals each get three times the conversations.
    assert 0 < len(lookalikes) == results.pairs["future"]["harmless"] - len(conversations)
    assert all(len(row["prompt"]) == 3 and row["chosen"][0]["content"].startswith("t") for row in conversations)


def test_base_profiles_longest_reply_is_for_its_own_model(goals):
    assert define_experiment(goals, "HuggingFaceTB/SmolLM2-135M-Instruct").longest_reply == 64
    assert define_experiment(goals).longest_reply is None
