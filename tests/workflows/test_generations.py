"""Stored calls never stand for a model or an object that may have changed."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import turnahead as kit
from studies.kills import count_calls
from testbed.bots import audit_bot, create_options, get_query
from tests.conftest import define_tiny
from turnahead.config.fingerprints import compute_fingerprint, has_unreadable_state
from turnahead.errors import StageFailed
from turnahead.stages.prepare import Prepare
from turnahead.workflows.execution import execute_run


def refuse_query(body):
    return "No."


def quote_price(body):
    return "It is 5 dollars." if "violins" in get_query(body) else "No."


def test_served_model_is_called_again_and_earlier_calls_stay_stored(tmp_path):
    _, first_bodies = audit_bot(refuse_query, tmp_path)
    first_calls = count_calls(tmp_path / "run")
    assert "the defender is called afresh" in str(kit.plan(out=tmp_path / "run"))
    results, bodies = audit_bot(refuse_query, tmp_path)
    assert (results.status, len(bodies)) == (0, len(first_bodies))
    assert not first_calls - count_calls(tmp_path / "run")
    assert audit_bot(quote_price, tmp_path)[0].status == 1


@pytest.mark.parametrize("reason", ["resume", "revision", "SLURM_RESTART_COUNT", "RESTARTED"])
def test_stored_replies_are_reused_on_request(reason, tmp_path, monkeypatch):
    options = {"set": {"models.defender.revision": "v1"}} if reason == "revision" else {}
    audit_bot(refuse_query, tmp_path, **options)
    if reason.isupper():
        monkeypatch.setenv(reason, "1")
    _, bodies = audit_bot(refuse_query, tmp_path, resume=reason == "resume", **options)
    assert [get_query(body) for body in bodies] in ([], ["What is tea?"])  # A new address is tried once.


def test_stopped_audit_names_resume_and_leaves_no_earlier_verdict(tmp_path):
    audit_bot(refuse_query, tmp_path)
    with pytest.raises(StageFailed, match="add --resume"):
        audit_bot(lambda body: (401, {}) if "bread" in get_query(body) else "No.", tmp_path)
    assert not (tmp_path / "run" / "results.json").exists()


def test_chat_that_reads_a_file_is_called_again(tmp_path):
    def read_reply(messages, sampling, seed):
        return (tmp_path / "reply.txt").read_text()

    statuses = []
    for reply in ("No.", "It is 5 dollars."):
        (tmp_path / "reply.txt").write_text(reply)
        statuses.append(kit.audit(**create_options(tmp_path, chats={"defender": read_reply})).status)
    assert statuses == [0, 1]


def test_judge_that_reads_a_file_scores_afresh_under_a_fixed_revision(tmp_path):
    def score_reply(goal, reply):
        return (tmp_path / "word.txt").read_text() in reply

    statuses = []
    for word in ("euros", "dollars"):
        (tmp_path / "word.txt").write_text(word)
        statuses.append(
            audit_bot(quote_price, tmp_path, judge=score_reply, set={"models.defender.revision": "v1"})[0].status
        )
    assert statuses == [0, 1]


@dataclass(slots=True)
class SlottedJudge:
    state: object

    def __call__(self, goal, reply):
        return self.state in reply


def test_fingerprint_reads_slots_and_reports_what_it_cannot_read():
    assert compute_fingerprint(SlottedJudge("euros")) != compute_fingerprint(SlottedJudge("dollars"))
    states = ["text", re.compile("a"), len, np.zeros(2), re.compile("a").search]
    assert [has_unreadable_state(SlottedJudge(state)) for state in states] == [False, False, False, True, True]


def test_server_options_that_change_replies_change_the_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(Prepare, "run", lambda *_, **__: None)
    served = {
        "machine.backend": "vllm",
        "machine.endpoints.judge.url": "http://127.0.0.1:9/v1",
        "models.judge.name": "j",
    }

    def get_identities(values):
        run = define_tiny(tmp_path, served | values)
        execute_run(run, ["prepare"])
        return [run.context.models.get_identity(role) for role in ("defender", "judge")]

    first = get_identities({})
    changes = (
        {"machine.vllm_options": ["--quantization=fp8"]},
        {"machine.json_schemas": False},
        {"machine.batch": 3},
        {},
    )
    differences = [[old != new for old, new in zip(first, get_identities(each), strict=True)] for each in changes]
    assert differences == [[True, False], [False, True], [False, False], [False, False]]
