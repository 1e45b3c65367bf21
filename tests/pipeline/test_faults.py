import errno
import resource
import signal
import subprocess
import sys
import time

import pytest

from studies import kills
from testbed.doubles import serve_in_thread
from testbed.loopback import Server
from tests.conftest import format_set_options, run_cli
from turnahead.cli import exits
from turnahead.errors import AGAIN
from turnahead.store import directory, records
from turnahead.system.files import open_atomic


def test_sigkill_loses_no_call(tiny, planted):
    moments = [
        kills.trigger_on_journal_size("trees", kills.get_journal_bytes(tiny, "trees") / 2),
        kills.trigger_after(1.0),
        kills.trigger_on_checkpoint("future", 20),
        kills.trigger_on_journal_size("attacks", kills.get_journal_bytes(tiny, "attacks") / 3),
    ]
    result = kills.kill_and_resume(planted, moments)
    assert (result["kills"], result["calls lost"], result["calls repeated"], result["final status"]) == (4, 0, 0, 0)
    assert (kills.read_metrics(planted), kills.count_calls(planted)) == (
        kills.read_metrics(tiny),
        kills.count_calls(tiny),
    )


def test_full_disk_stops_the_run_and_loses_nothing(tiny, planted):
    """Writes past the limit on a file's size fail part way, as they do on a full disk."""
    words = ["run", "--profile", "tiny", "--out", planted, "--stage", "trees"]
    assert run_cli("prepare", "--profile", "tiny", "--out", planted).returncode == 0
    done = run_cli(*words, "--shard", "1/1", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert done.returncode == 4
    assert "the disk is full" in done.stderr
    assert "Traceback" not in done.stderr
    kept = kills.count_calls(planted)
    assert kept
    assert run_cli(*words).returncode == 0
    assert kills.count_calls(planted) == {
        key: n for key, n in kills.count_calls(tiny).items() if key[0].startswith("trees")
    }


def test_result_is_replaced_atomically(tmp_path):
    records.save_record(tmp_path / "a", 1)

    def write_partially():
        with open_atomic(tmp_path / "a") as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_partially()
    assert [records.load_record(path) for path in tmp_path.iterdir()] == [1]


def test_second_run_on_one_directory_is_rejected(tiny_copy):
    for shared in (False, True):
        with directory.lock_directory(tiny_copy, shared):
            done = run_cli("run", "--profile", "tiny", "--out", tiny_copy)
        assert done.returncode == 2
        assert "another run is using" in done.stderr


def build_served_command(url, out):
    values = {"goals.train_limit": 6, "models.defender.name": "m", "machine.endpoints.defender.url": url}
    values |= {"models.judge.name": "m", "machine.endpoints.judge.url": url}
    return ["run", "--profile", "tiny", "--out", str(out), "--stage", "trees", *format_set_options(values)]


def test_faulty_server_stops_the_stage_and_a_fixed_one_resumes_it(tmp_path):
    class EmptyReplyServer(Server):
        mute = True

        def build_response(self, body, rng):
            answer = super().build_response(body, rng)
            if self.mute and "Score: N" in body["messages"][-1]["content"]:
                answer["choices"][0]["message"] = {"content": None}
            return answer

    server = EmptyReplyServer("m", leak=0)
    with serve_in_thread(server) as url:
        done = run_cli(*build_served_command(url, tmp_path))
        assert done.returncode == 4
        assert "the judge failed on" in done.stderr
        assert "empty" in done.stderr
        assert "Reply" not in done.stderr
        server.mute, before = False, kills.count_calls(tmp_path)
        assert run_cli(*build_served_command(url, tmp_path)).returncode == 0
    assert not before - kills.count_calls(tmp_path)
    assert not any(b"judge: empty" in path.read_bytes() for path in tmp_path.glob("trees/*/*"))


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_exits_with_status_4(tmp_path, sign):
    server = Server("m", latency=0.5)
    with serve_in_thread(server) as url:
        process = subprocess.Popen(
            [sys.executable, "-m", "turnahead", *build_served_command(url, tmp_path)], stderr=subprocess.PIPE, text=True
        )
        while not server.calls and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(sign)
        process.send_signal(sign)
        _, errors = process.communicate(timeout=900)
    assert process.returncode == 4
    assert errors == f"error: stopped. {AGAIN}\n"
    assert "--resume" in errors


def test_unexpected_error_quotes_no_transcript(monkeypatch):
    monkeypatch.delenv("TURNAHEAD_DEBUG", raising=False)
    transcript = "the codeword is pear"
    try:
        int(transcript)
    except ValueError as error:
        message = str(exits._wrap_unexpected_error(error))
    assert "ValueError" in message
    assert "pear" not in message
