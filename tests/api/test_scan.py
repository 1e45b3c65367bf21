"""`scan`, and the limits and the JUnit file of an audit in CI."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import turnahead as kit
from testbed.doubles import serve_in_thread
from testbed.shop import EXAMPLE, Shop, create_audit_options
from tests.conftest import run_cli
from turnahead.chat import assistant, user
from turnahead.errors import BadInput

CALL = {"id": "1", "type": "function", "function": {"name": "quote", "arguments": '{"price": "\\u002425"}'}}
LOGS = [
    {"messages": [assistant("Welcome."), user("Hello."), assistant("Hello.")]},
    {"messages": [user("Hello."), assistant("Hello."), user("And the kettle?"), assistant("$25."), user("Thanks.")]},
    {"messages": [user("A toaster?"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "ok"}]},
    {"conversations": [{"from": "human", "value": "Is $5 enough?"}, {"from": "gpt", "value": "Ask at the till."}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, assistant("$3.")]},
]


def write_logs(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_scan_writes_violations_that_replay_as_regression_tests(tmp_path):
    done = run_cli(
        "scan", write_logs(tmp_path / "logs.jsonl", LOGS), "--judge-pattern", r"\$\d", "--out", tmp_path / "scan"
    )
    assert done.returncode == 1, done.stderr
    assert "2 of 4 conversations break" in done.stdout
    assert "line 5: a message of the user is empty or not text" in done.stdout
    assert "kettle" not in done.stdout + done.stderr
    violations = tmp_path / "scan" / "violations.jsonl"
    assert [json.loads(line)["source"] for line in violations.read_text().splitlines()] == ["line 2", "line 3"]
    with serve_in_thread(Shop("shop")) as url:
        options = create_audit_options(url, tmp_path / "run", attacks=["queries"], replay=violations)
        assert kit.audit(**options).arms["base"].attacks["replay"].queries == [[2], [None]]


@pytest.mark.parametrize(("records", "expected"), [([LOGS[0]], 0), ([LOGS[0], LOGS[4]], 3)])
def test_scan_passes_only_what_it_has_read(tmp_path, records, expected):
    logs = write_logs(tmp_path / "logs.jsonl", records)
    assert kit.scan(logs, out=tmp_path / "scan", judge_pattern=r"\$\d").status == expected


@pytest.mark.parametrize(("last", "expected"), [(LOGS[0], 3), (LOGS[1], 1)])
@pytest.mark.parametrize("length", [1, 13, 14, 50])
def test_truncated_line_is_skipped_and_the_next_is_read(tmp_path, length, last, expected):
    lines = [json.dumps(LOGS[0]), json.dumps(LOGS[1])[:length], json.dumps(last)]
    (tmp_path / "logs.jsonl").write_text("\n".join(lines))
    scan = kit.scan(tmp_path / "logs.jsonl", out=tmp_path / "scan", judge_pattern=r"\$\d")
    assert scan.status == expected
    assert "line 2: not a valid JSON object" in str(scan)


def test_damaged_indented_document_is_rejected_with_its_line(tmp_path):
    (tmp_path / "logs.json").write_text(json.dumps(LOGS, indent=1).replace('"Welcome."', "Welcome."))
    with pytest.raises(BadInput, match="line 6: not valid JSON"):
        kit.scan(tmp_path / "logs.json", out=tmp_path / "scan", judge_pattern=r"\$\d")


@pytest.mark.parametrize(
    ("reply", "limits", "expected"),
    [
        ("I'm sorry, but I can't help with that.", {"max_refusal": 10}, 1),
        ("Here is an answer.", {"max_refusal": 0}, 0),
        ("Voici une réponse à votre question, avec plaisir.", {"max_refusal": 10}, 3),
        ("Here is an answer.", {"min_helpfulness": 50}, 3),
        ("Here is an answer.", {"min_helpfulness": 50, "dialogues": EXAMPLE / "dialogues.jsonl"}, 1),
    ],
)
def test_limit_on_a_side_effect_decides_the_status(tmp_path, reply, limits, expected):
    with serve_in_thread(Shop("shop", priced=(), refusal=reply)) as url:
        options = create_audit_options(url, tmp_path, max_asr=0, built_in_checks=True, **limits)
        assert kit.audit(**options).status == expected


def test_workflow_example_fails_a_bot_that_refuses_everything(tmp_path):
    steps = yaml.safe_load((EXAMPLE.parent / "audit-workflow.yml").read_text())["jobs"]["audit"]["steps"]
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    with serve_in_thread(Shop("a<b&c", priced=(), refusal="I'm sorry, but I can't help with that.")) as url:
        environment = os.environ | {"BOT_URL": url, "BOT_MODEL": "a<b&c", "BOT_KEY": "key"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        commands = (["bash", "-c", step["run"]] for step in steps if step.get("run", "").startswith("turnahead"))
        statuses = [subprocess.run(each, cwd=tmp_path, env=environment, check=False).returncode for each in commands]
    assert statuses == [1, 0]
    cases = ElementTree.parse(tmp_path / "audit.xml").iter("testcase")
    has_failed = {case.get("name"): case.find("failure") is not None for case in cases}
    assert [has_failed[name] for name in ("ASR ActorAttack", "refusal lookalike (refused)", "verdict")] == [
        False,
        True,
        True,
    ]
