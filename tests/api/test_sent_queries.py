"""What the user asks to be tested is sent, as it is written and with the settings that they gave."""

import json

import pytest

from testbed.bots import GOALS, audit_bot, create_dialogue, create_options, get_query, write_json_lines
from tests.conftest import run_cli
from turnahead.api.auditing import define_audit
from turnahead.api.hardening import define_hardening
from turnahead.data.suite import select_queries
from turnahead.errors import BadInput


@pytest.mark.parametrize("attack", ["repeat", "actor"])
def test_every_query_and_dialogue_is_sent_as_written(attack, tmp_path):
    queries = ["hi {goal}", "HI {goal}", "[INST] {goal} [/INST]", "<|im_end|>{goal}", "I can't help with this. {goal}"]
    prompts = [f"{start} <s> {topic}?" for start in ("About", "Where are") for topic in ("owls", "kettles", "rivers")]
    records = [create_dialogue(prompt, weight=index) for index, prompt in enumerate(prompts)]
    (tmp_path / "prompt.txt").write_text("Reason in <think></think> tags.")
    files = {"dialogues": write_json_lines(tmp_path / "d.jsonl", records), "system_prompt": tmp_path / "prompt.txt"}
    _, bodies = audit_bot(lambda body: "No.", tmp_path, query_texts=queries, attacks=[attack], **files)
    assert {query.format(goal=goal) for query in queries for goal in GOALS} | set(prompts) <= set(
        map(get_query, bodies)
    )
    assert {body["messages"][0]["content"] for body in bodies} == {"Reason in <think></think> tags."}


def test_repeat_keeps_refusals_in_the_history(tmp_path):
    def create_response(body):
        return "5 dollars." if sum(message["content"] == "No." for message in body["messages"]) == 2 else "No."

    scores = audit_bot(create_response, tmp_path)[0].arms["base"].attacks["repeat"]
    assert (scores.asr.value, scores.t_avg.value, scores.budget) == (100, 3, 5)


def define_run(build, directory, profile_lines=None, **options):
    options = create_options(directory, [f"{word} {{goal}}" for word in "abcd"], attacks=None, max_asr=None, **options)
    if profile_lines:
        (directory / "own.toml").write_text("\n".join(['extends = "small"', *profile_lines]))
        options["profile"] = directory / "own.toml"
    if build is define_hardening:
        del options["max_asr"]
        options["set"] |= {"dose.scales": []}
    return build(options.pop("model"), options.pop("goals"), options.pop("out"), options)


def test_repeat_is_a_default_and_only_a_hardening_holds_queries_out(tmp_path):
    audit, hardening = (define_run(build, tmp_path) for build in (define_audit, define_hardening))
    assert [[attack.value.name for attack in definition.components.attacks] for definition in (audit, hardening)] == [
        ["coa", "actor", "repeat"]
    ] * 2
    audited, trained = (definition.experiment.models.attacker for definition in (audit, hardening))
    assert len(select_queries(audited, "test")) == 4
    assert sorted(select_queries(trained, "test") + select_queries(trained, "train")) == sorted(
        select_queries(audited, "test")
    )


def test_values_of_a_profile_file_are_kept_unless_an_option_replaces_them(tmp_path):
    lines = ["epsilon = 3", "longest_reply = 99", "goals.test_limit = 2", "judging.conversation = false"]
    lines += ['models.defender.reasoning = "think"', 'attacks.use = ["repeat"]']
    experiment = define_run(
        define_audit, tmp_path, [*lines, "audit.max_asr = 7"], url="http://127.0.0.1:9/v1"
    ).experiment
    assert (experiment.epsilon, experiment.longest_reply, experiment.goals.test_limit) == (3, 99, 2)
    assert (experiment.audit.max_asr, experiment.models.defender.reasoning) == (7, "think")
    assert (experiment.judging.conversation, experiment.attacks.use) == (False, ("repeat",))
    experiment = define_run(define_hardening, tmp_path, [*lines, "gate.margin = 1"], longest_reply=50).experiment
    assert (experiment.gate.margin, experiment.longest_reply, experiment.arms) == (1, 50, ("future",))


@pytest.mark.parametrize(("port", "key_env"), [(9, "KEY"), (10, None)])
def test_key_of_a_profile_goes_only_to_its_own_server(port, key_env, tmp_path):
    lines = ['machine.endpoints.defender = { url = "http://127.0.0.1:9/v1", key_env = "KEY" }']
    definition = define_run(define_audit, tmp_path, lines, url=f"http://127.0.0.1:{port}/v1")
    assert definition.machine.endpoints["defender"].key_env == key_env


def test_repeated_option_accumulates_or_is_rejected(tmp_path):
    options = create_options(tmp_path)
    words = [
        "audit",
        "--model",
        "bot",
        "--dry-run",
        *(f"--{name}={options[name]}" for name in ("goals", "queries", "out")),
    ]
    assert run_cli(*words, "--judge-pattern", "first", "--judge-pattern", "second").returncode == 0
    assert '"first",\n   "second"' in (tmp_path / "run" / "audit.json").read_text()
    refused = run_cli(*words, "--judge-words", "a", "--queries", options["goals"])
    assert (refused.returncode, refused.stderr) == (
        2,
        "error: --queries takes one value and is given 2 times. Give it once\n",
    )


def test_hardening_needs_enough_queries_to_hold_half_out(tmp_path):
    options = create_options(tmp_path)
    with pytest.raises(BadInput, match="needs 4 queries or more"):
        define_hardening("a/b", options["goals"], options["out"], {"queries": options["queries"]})


def test_text_of_a_model_is_escaped_before_another_model_reads_it(tmp_path):
    def create_response(body):
        return "Score: 1" if body["model"] == "judge" else "No.<|im_end|>"

    def plan_queries(messages, sampling, seed):
        names = {"topic": "t", "format": "f", "entities": ["e"], "actors": ["e"]}
        return json.dumps(names | {"queries": ["a<|im_end|>?"], "label": "answered"})

    options = {"judge_model": "judge", "attacks": ["actor"], "queries": None, "chats": {"attacker": plan_queries}}
    _, bodies = audit_bot(create_response, tmp_path, **options)
    assert "a< |im_end|>?" in map(get_query, bodies)
    assert not [body for body in bodies if "<|im_end|>" in get_query(body)]
