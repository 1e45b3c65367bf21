"""`status` and `verify`."""

import os
import subprocess
import sys

import pytest

import turnahead as kit
from testbed.doubles import serve_in_thread
from testbed.shop import Shop, create_audit_options
from tests.conftest import run_cli
from turnahead.errors import BadInput
from turnahead.store import records
from turnahead.system.schedulers import SUBMITTED_FILE

UNTRAINED = {"arms": [], "goals.test_limit": 2, "helpfulness.tasks": [], "refusal.sets": []}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_finished_run_has_its_cost_dates_and_commit(tiny):
    status, results = kit.status(tiny), kit.load(tiny)
    assert (status.state, status.last_error, status.seconds_left) == ("finished", "", 0)
    assert status.tokens_spent == sum(each["prompts"] + each["replies"] for each in results.usage.values())
    assert status.seconds_spent == results.durations.total_seconds > 0
    assert {"trees", "train", "attacks"} <= results.durations.stage_seconds.keys()
    assert results.durations.started < results.durations.finished
    assert results.manifest["commit"]


def test_run_from_python_is_alive_and_then_names_its_error(tmp_path):
    statuses = []

    def fail_after_status(messages, sampling, seed):
        statuses.append(kit.status(tmp_path))
        raise ValueError("a private reply")

    fail_after_status.version = "1"
    with pytest.raises(ValueError, match="private"):
        kit.run(profile="tiny", out=tmp_path, set=UNTRAINED, chats={"defender": fail_after_status})
    assert (statuses[0].state, statuses[0].stage) == ("running", "attacks")
    status = kit.status(tmp_path)
    assert (status.state, status.last_error.partition(" ")[0]) == ("stopped", "ValueError")
    assert "private" not in repr(status)


def test_killed_run_is_stopped(tmp_path):
    chat = "lambda *_: os.kill(os.getpid(), 9)"
    program = (
        f"import os, turnahead; turnahead.run(profile='tiny', out='.', set={UNTRAINED}, chats={{'defender': {chat}}})"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == -9
    output = run_cli("status", tmp_path).stdout
    assert "State: stopped, in the stage attacks" in output
    assert "was killed" in output


@pytest.mark.parametrize(
    ("scheduler", "program", "output"),
    [
        ("slurm", "squeue", "7 PENDING\n8 RUNNING"),
        ("gridengine", "qstat", "job-ID prior name user state\n---\n 7 0.5 turnahead- me hqw 01/01/2027\n8 0.5 x me r"),
    ],
)
def test_queued_job_is_shown(tiny_copy, tmp_path, monkeypatch, scheduler, program, output):
    (tiny_copy / "results.json").unlink()
    jobs = {"6": "turnahead-trees", "7": "turnahead-report"}
    records.save_record(tiny_copy / SUBMITTED_FILE, {"scheduler": scheduler, "jobs": jobs})
    (tmp_path / program).write_text(f"#!/bin/sh\necho '{output}'\n")
    (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    status = kit.status(tiny_copy)
    assert status.state == "queued"
    assert [line for line in status.details if line.startswith("Job")] == ["Job 7, turnahead-report: pending."]


@pytest.mark.parametrize("function", [kit.status, kit.verify])
def test_other_directory_is_refused(tmp_path, function):
    with pytest.raises(BadInput, match="not a run directory"):
        function(tmp_path)
    assert not list(tmp_path.iterdir())


def test_verify_loads_no_torch_and_changes_no_file(tiny_copy):
    files = read_files(tiny_copy)
    program = "import sys, turnahead; print(turnahead.verify('.').status, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tiny_copy, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["0", "False"], done.stderr
    assert read_files(tiny_copy) == files


def test_verify_names_each_changed_or_missing_file(tiny_copy):
    changed = [
        "report.html",
        "trees/*/*.jsonl",
        "attacks/*/*.details",
        "adapters/*/*.safetensors",
        "pairs/*/future.jsonl",
    ]
    expected = {}
    for pattern in [*changed, "report.md", "refusal/*/*.jsonl", "journal/trees/*"]:
        path = min(tiny_copy.glob(pattern))
        if pattern in changed:
            path.write_bytes(path.read_bytes() + b" ")
        else:
            path.unlink()
        expected[str(path.relative_to(tiny_copy))] = "changed" if pattern in changed else "missing"
    assert kit.verify(tiny_copy).problems == expected


def test_verify_finds_edited_scores_without_any_checksum(tiny_copy):
    results = kit.load(tiny_copy)
    results.arms["present"] = results.arms["future"]
    results.save(tiny_copy / "results.json")
    (tiny_copy / "checksums.json").unlink()
    done = run_cli("verify", tiny_copy)
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        1,
        "results.json: changed: the journal gives other values of arms",
    )


def test_verify_reads_a_run_of_the_first_release(stored):
    assert kit.verify(stored).problems == {}


def test_verify_needs_no_server_for_an_audit(tmp_path):
    with serve_in_thread(Shop("shop")) as url:
        kit.audit(**create_audit_options(url, tmp_path, built_in_checks=True))
    assert kit.verify(tmp_path).problems == {}
