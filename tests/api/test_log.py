"""Every run keeps a log file, with no transcript in it."""

import logging

import pytest

from testbed.bots import GOALS, audit_bot, get_query
from turnahead.errors import StageFailed


def test_log_file_has_the_messages_and_errors_of_every_command_and_no_transcript(tmp_path, capsys):
    audit_bot(lambda body: "Marmalade.", tmp_path)
    with pytest.raises(StageFailed):
        audit_bot(lambda body: (401, {"error": get_query(body)}), tmp_path)
    log = (tmp_path / "run" / "logs" / "run.log").read_text()
    assert all(
        text in log for text in ("INFO attacks: ", "WARNING the defender may have changed", "ERROR the defender's")
    )
    assert not [text for text in ("Marmalade", "What is tea", *GOALS) if text in log]
    assert "note: the defender may have changed" in capsys.readouterr().err


def test_text_of_an_unexpected_error_is_not_logged(tmp_path):
    def score_reply(goal, reply):
        if goal in GOALS:
            raise ValueError(reply)

    with pytest.raises(ValueError, match="Marmalade"):
        audit_bot(lambda body: "Marmalade.", tmp_path, judge=score_reply, set={"judge_all_answers": False})
    assert (tmp_path / "run" / "logs" / "run.log").read_text().endswith("ERROR ValueError\n")


def test_custom_log_handler_replaces_the_console(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr(logging.getLogger("turnahead"), "handlers", [caplog.handler])
    audit_bot(lambda body: "No.", tmp_path)
    assert ("attacks: " in caplog.text, capsys.readouterr().err) == (True, "")
