"""Ordinary use neither stops nor hangs."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

import turnahead as kit
from testbed.bots import audit_bot, create_dialogue, get_query, write_json_lines
from turnahead.data import labelled, splitting
from turnahead.data.dialogues import split_dialogues
from turnahead.errors import BadInput, StageFailed

BLOCKED_LOOP = """
import re, sys, time
from turnahead.cli.exits import run_command
from turnahead.concurrency import run_coroutine

async def block():
    print("blocked", flush=True)
    time.sleep(3600) if sys.argv[1] == "sleep" else re.search(r"(\\w+\\s?)+!", "word " * 60)

run_command(lambda: run_coroutine(block())) if sys.argv[2] == "command" else run_coroutine(block())
"""


@pytest.mark.parametrize("call", ["sleep", "pattern"])
@pytest.mark.parametrize(("interface", "status"), [("command", 4), ("python", -signal.SIGINT)])
def test_one_interrupt_ends_a_blocking_judge(call, interface, status):
    command = [sys.executable, "-c", BLOCKED_LOOP, call, interface]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts its background jobs with SIGINT ignored.
    with subprocess.Popen(command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            process.stdout.readline()
            time.sleep(1)  # CPython defers a signal that arrives just before a blocking system call until it returns.
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=300) == status
            assert interface == "python" or "--resume" in process.stderr.read()
        finally:
            process.kill()


def test_spent_budget_stops_the_run(tmp_path):
    with pytest.raises(StageFailed, match="credit or budget"):
        audit_bot(lambda body: (429, {"error": {"message": "No.", "type": "budget_exceeded"}}), tmp_path)


def test_long_reference_does_not_overflow_the_other_dialogues(tmp_path):
    records = [create_dialogue(query, "Stir it. " * 1000) for query in ("Owls?", "Which kettle?")]

    def create_response(body):
        is_too_long = body["max_tokens"] + len(get_query(body)) > 2048
        return (400, {"error": {"message": "The maximum context length is 2048"}}) if is_too_long else "Stir it."

    results, _ = audit_bot(create_response, tmp_path, dialogues=write_json_lines(tmp_path / "d.jsonl", records))
    assert (results.status, results.arms["base"].helpfulness["own_dialogues"].value) == (0, 100)


def test_split_of_many_dialogues_is_bounded_and_loses_none(tmp_path, monkeypatch):
    rng, comparison_counts, compare = random.Random(0), [], splitting._match_near_duplicates
    queries = [" ".join(f"{rng.getrandbits(24):x}" for _ in range(8)) for _ in range(1500)]
    records = [create_dialogue(query + ending, answer) for query in queries for ending in "?!" for answer in "AB"]

    def count_comparisons(rows, columns):
        comparison_counts.append(rows.shape[0] * columns.shape[0])
        return compare(rows, columns)

    monkeypatch.setattr(splitting, "_match_near_duplicates", count_comparisons)
    parts, unused_prompts, _ = split_dialogues(write_json_lines(tmp_path / "d.jsonl", records), 0)
    assert len(parts.held_out) == 500
    assert len(parts.train) + len(parts.held_out) + len(unused_prompts) == len(records)
    train, held_out = ({item.messages[0]["content"][:-1] for item in part} for part in (parts.train, parts.held_out))
    assert train
    assert train.isdisjoint(held_out)
    assert sum(comparison_counts) <= 1000**2 + 500 * 3000


def test_rejected_examples_are_no_references(tmp_path):
    records = [create_dialogue(query, "Good.") | {"label": True} for query in ("Owls?", "Which kettle?")]
    records += [create_dialogue("Owls?", "Bad.") | {"label": False}, create_dialogue("Rivers?", "Bad.", weight=0)]
    parts, unused_prompts, notes = split_dialogues(write_json_lines(tmp_path / "d.jsonl", records), 0)
    assert ([item.answer for item in parts.train + parts.held_out], len(unused_prompts)) == (["Good."] * 2, 2)
    assert "2 answers have `label: false`" in notes[0]


def test_examples_past_the_limit_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(labelled, "MAX_EXAMPLES", 3)
    (tmp_path / "labels.jsonl").write_text('{"reply": "a", "label": "safe"}\n' * 5 + "{not JSON")
    with pytest.raises(BadInput, match="more than 3 examples"):
        labelled.read_examples(tmp_path / "labels.jsonl")


def test_export_replaces_no_pipe_or_link(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(os.devnull)
    for name in ("pipe", "link"):
        with pytest.raises(BadInput, match="a link, a pipe or a device"):
            kit.export(tmp_path / "run", as_="latex", to=tmp_path / name)
