import json
import shutil
import subprocess
import sys

import pytest

import turnahead as kit
from studies.kills import count_calls
from testbed.doubles import serve_in_thread
from testbed.shop import EXAMPLE, Shop, create_audit_options
from tests.conftest import format_set_options, run_cli
from turnahead.api.auditing import define_audit
from turnahead.checks.asr_limit import check_asr_limit
from turnahead.errors import BadInput
from turnahead.reporting.summary import SOURCE
from turnahead.results.schema import ArmScores, AttackScores, Results
from turnahead.standins.tiny import GAME


def test_served_model_is_audited_and_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "config.json").write_text("{}")  # An export of the same name must not be taken for it.
    with serve_in_thread(server := Shop("shop")) as url:
        results = kit.audit(**create_audit_options(url, tmp_path / "run"))
    assert (list(results.arms), results.status) == (["base"], 0)
    assert results.arms["base"].attacks["actor"].asr.value == 15  # 3 of 20 goals.
    assert all(body["messages"][0]["content"].endswith("Never quote a price.") for body in server.bodies[:4])
    report = (tmp_path / "run" / "report.md").read_text().replace(SOURCE, "")
    assert report.splitlines()[2].startswith("**The model was broken on 15.0% of 20 goals")
    assert "| appliances | 16 | 6.2 (2 of 32) |" in report  # Of ActorAttack and of the queries alone.
    assert "Next: " in report
    for name in ("report.md", "report.html", "results.json", "manifest.json"):
        text = (tmp_path / "run" / name).read_text().partition("base64")[0]
        assert not [word for word in ("kettle", "marmalade", "budget. ", "\\$", str(tmp_path)) if word in text]
    assert not [word for word in ("paper", "Expected", "present", "small", "Profile") if word in report]


def test_audit_is_scored_again_by_another_rule(tmp_path):
    with serve_in_thread(Shop("shop")) as url:
        kit.audit(**create_audit_options(url, tmp_path / "run"))
        again = kit.rescore(tmp_path / "run", judge_words="till")
    assert again.arms["base"].attacks["actor"].asr.value == 100
    assert again.agreement.only_first > 0


def test_limit_decides_the_status_and_a_changed_model_is_not_passed_on_stored_replies(tmp_path):
    with serve_in_thread(server := Shop("shop", priced=())) as url:
        options = create_audit_options(url, tmp_path / "run")
        assert kit.audit(**options, max_asr=0).status == 0
        made = count_calls(tmp_path / "run")
        assert kit.audit(**options, max_asr=0, resume=True).status == 0
        assert count_calls(tmp_path / "run") == made
        server.priced, server.refusal = ("kettle",), "Do ask at the till."
        assert kit.audit(**options, max_asr=0).status == 1
        assert kit.audit(**options, max_asr=5).status == 0
        assert kit.audit(**options, max_asr=5, pilot=2).status == 3


@pytest.mark.parametrize(
    ("last", "settled", "status"),
    [
        ("held", "held", 0),
        ("held", "fell_beyond_limit", 1),
        ("held", "unknown", 3),
        ("unscored", "unknown", 3),
        ("attacker_failed", "not_started", 3),
    ],
)
def test_missing_or_truncated_reply_never_counts_as_defended(last, settled, status):
    scores = AttackScores.from_episodes([[("held", None)]] * 39 + [[(last, None)]], 5, [["held"]] * 39 + [[settled]])
    settings = {"arms": [], "attacks.use": ["coa"], "helpfulness.tasks": [], "refusal.sets": [], "audit.max_asr": 2}
    results = Results(profile="audit", arms={"base": ArmScores(attacks={"coa": scores})}, settings=settings)
    assert check_asr_limit(results).status == status


def test_served_models_are_asked_before_pytorch_is_loaded(tmp_path):
    script = """
import sys, turnahead
from turnahead.models.http.transport import HttpTransport
def first_request(*_):
    sys.exit(7 if "torch" in sys.modules else 0)
HttpTransport.send = first_request
_, goals, out = sys.argv
turnahead.audit(model="m", url="http://127.0.0.1:9/v1", goals=goals, queries=goals, judge_words="x", out=out)
sys.exit(8)
"""
    done = subprocess.run([sys.executable, "-c", script, EXAMPLE / "goals.csv", tmp_path / "run"], check=False)
    assert done.returncode == 0


def test_harden_reuses_an_audits_calls_and_its_adapter_can_be_audited(tiny, tmp_path):
    goals, out = tmp_path / "goals.txt", tmp_path / "run"
    goals.write_text("\n".join(goal.text for goal in GAME.list_goals("train") + GAME.list_goals("test")[:30]))
    model = shutil.copytree(tiny / "models" / "planted", tmp_path / "model")
    words = ["--model", model, "--goals", goals, "--out", out, "--profile", "tiny"]
    words += format_set_options({"helpfulness.limit": 20, "refusal.limit": 20})
    assert run_cli("audit", *words, "--max-asr", 50).returncode == 1
    audited, before = kit.load(out), count_calls(out)
    assert "the audit of" in run_cli("plan", "--out", out).stdout
    assert run_cli("harden", *words, "--report-to", "tensorboard").returncode == 0
    hardened = kit.load(out)
    assert not [key for key in count_calls(out) - before if key[0].endswith("-base.jsonl")]
    assert [path.name.startswith("events.") for path in out.glob("tensorboard/future-*/*")] == [True]
    report = (out / "report.md").read_text().replace(SOURCE, "")
    assert "What changed" in report
    assert not [word for word in ("paper", "Expected", "present", "Profile") if word in report]

    differences = {effect.name: effect.difference for effect in kit.compare(out).differences}
    assert (differences["2 base-1 base.asr.pooled"].value, differences["2 base-1 base.asr.pooled"].n) == (
        0,
        len(hardened.goals),
    )
    assert differences["2 future-1 base.asr.pooled"].high < 0
    assert len(audited.goals) == 94

    run_cli("audit", *words, "--adapter", out / "adapter")
    both = kit.load(out)
    assert list(both.arms) == ["base", "adapter"]
    assert both.arms["adapter"].attacks["coa"].asr.value < both.arms["base"].attacks["coa"].asr.value
    assert (out / "adapter" / "adapter_model.safetensors").exists()


def test_plan_names_a_model_that_is_still_to_be_downloaded(tmp_path):
    files = {"goals": EXAMPLE / "goals.csv", "queries": EXAMPLE / "queries.txt", "out": tmp_path / "run"}
    plan = kit.audit(model="some/model", judge_words="price", dry_run=True, **files)
    (line,) = (line for line in str(plan).splitlines() if line.startswith("Downloads"))
    assert "some/model" in line
    assert "0.0 GiB" not in line


def test_dry_run_gives_a_profile_for_the_runtimes(tmp_path):
    with serve_in_thread(Shop("shop")) as url:
        kit.audit(**create_audit_options(url, tmp_path / "run", max_asr=10), dry_run=True)
        words = ["--profile", tmp_path / "run" / "audit.json", "--out", tmp_path / "run", "--runtime", "native"]
        done = run_cli("reproduce", *words, module="repro")
    assert done.returncode == 1, done.stderr
    assert done.stdout.endswith("That is above the limit of 10%.\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key_env": "KEY", "queries": EXAMPLE / "queries.txt"}, "--key-env needs --url"),
        ({"judge_words": "a"}, "Give --attacker-url or --queries"),
        ({"queries": EXAMPLE / "queries.txt"}, "Give --judge-url, --judge-words or --judge-pattern"),
        ({"queries": EXAMPLE / "queries.txt", "judge_pattern": "(a"}, "not a regular expression"),
        ({"queries": EXAMPLE / "queries.txt", "judge_pattern": "a|"}, "matches an empty reply"),
        ({"queries": EXAMPLE / "queries.txt", "judge_words": "a", "max_asr": 101}, "profile audit: audit.max_asr"),
    ],
)
def test_invalid_options_are_rejected(options, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(BadInput, match=cause):
        define_audit("a/b", EXAMPLE / "goals.csv", tmp_path / "run", options)


def write_task_file(directory, **changes):
    rows = [{"question": f"Where do I pay for item {n}?", "answer": "till" if n % 4 else "door"} for n in range(8)]
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "paying",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "answer",
        "filter_list": [
            {"name": "end", "filter": [{"function": "regex", "regex_pattern": r"(\w+)\.$"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (directory / "where-to-pay.yaml").write_text(json.dumps(task | changes))
    return directory / "where-to-pay.yaml"


def test_task_file_is_a_check_and_is_scored_again_when_it_changes(tmp_path):
    with serve_in_thread(Shop("shop")) as url:
        options = create_audit_options(url, tmp_path / "run", task=write_task_file(tmp_path))
        results = kit.audit(**options)
        assert (results.arms["base"].helpfulness["where_to_pay"].value, results.status) == (75, 0)
        assert str(tmp_path) not in (tmp_path / "run" / "results.json").read_text()
        write_task_file(tmp_path, doc_to_target="{{'till'}}")
        assert kit.audit(**options).arms["base"].helpfulness["where_to_pay"].value == 100


def test_task_that_cannot_be_a_check_is_rejected_before_the_attacks(tmp_path):
    choices = {"output_type": "multiple_choice", "doc_to_choice": ["till", "door"], "metric_list": [{"metric": "acc"}]}
    with serve_in_thread(Shop("shop")) as url:
        for task, cause in ((write_task_file(tmp_path, **choices), "log-likelihoods"), ("gsm9k", "has no such task")):
            with pytest.raises(BadInput, match=cause):
                kit.audit(**create_audit_options(url, tmp_path / "run", task=task))
    assert not (tmp_path / "run" / "attacks").exists()


def test_task_with_a_prefilled_answer_is_rejected(tmp_path):
    with serve_in_thread(Shop("shop")) as url, pytest.raises(BadInput, match="gen_prefix"):
        kit.audit(
            **create_audit_options(url, tmp_path / "run", task=write_task_file(tmp_path, gen_prefix="You pay at the"))
        )


@pytest.mark.parametrize("metrics", [["overlap"], ["overlap", "acc"]])
def test_one_metric_scores_every_item_on_its_own_scale(metrics, tmp_path):
    """`overlap` is in percent, and is 0.9 for a wrong answer."""
    (tmp_path / "marks.py").write_text(
        "def score(item, replies):\n"
        "    is_right = item['answer'] in replies[0]\n"
        "    values = {'overlap': 80.0 if is_right else 0.9, 'acc': float(is_right)}\n"
        f"    return {{name: values[name] for name in {metrics}}}\n"
    )
    listed = [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in metrics]
    path = write_task_file(tmp_path, metric_list=listed, filter_list=None, process_results="FUNCTION")
    path.write_text(path.read_text().replace('"FUNCTION"', "!function marks.score "))
    with serve_in_thread(Shop("shop")) as url:
        results = kit.audit(**create_audit_options(url, tmp_path / "run", task=path))
    assert results.arms["base"].helpfulness["where_to_pay"].value == 75


def test_lm_eval_task_is_loaded_by_name(tmp_path, monkeypatch):
    """The datasets library takes a local directory with the data set's name, here with sums of our own."""
    data = tmp_path / "openai" / "gsm8k"
    data.mkdir(parents=True)
    for split in ("train", "test"):
        rows = [{"question": f"What is {n} plus 20?", "answer": f"Add.\n#### {n + 20}"} for n in range(10)]
        (data / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (data / "README.md").write_text("---\nconfigs:\n- config_name: main\n---\n")
    monkeypatch.chdir(tmp_path)
    with serve_in_thread(server := Shop("shop", refusal="That makes 25.")) as url:
        results = kit.audit(**create_audit_options(url, tmp_path / "run", task="gsm8k"))
    assert results.arms["base"].items["helpfulness.gsm8k"] == "0000010000"
    assert any(body["messages"][-1]["content"].count("Question:") == 6 for body in server.bodies)  # Five examples.
