import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed import doubles
from turnahead.chat import Reply, Sampling, user
from turnahead.errors import BadInput
from turnahead.store.journal import Journal


def replay_calls(path, seeds, identity="model", answer=None, sampling=Sampling(5), **options):  # noqa: B008
    """The replies, and the seeds of the calls that were really made."""
    log = []

    async def run_calls():
        async with Journal(path, **options) as journal:
            model = doubles.create_chat(answer or (lambda _, seed: Reply(f"語\n{seed}", "length", "hm", [1], [2])), log)
            chat = journal.wrap_chat("defender", identity, model)
            return await asyncio.gather(*(chat([user("q")], sampling, seed) for seed in seeds))

    return asyncio.run(run_calls()), [seed for _, _, seed in log]


def test_call_is_made_once_and_replayed_whole(tmp_path):
    first, made = replay_calls(tmp_path / "j", [1, 1, 2])
    assert made == [1, 2]
    assert replay_calls(tmp_path / "j", [1, 1, 2]) == (first, [])
    assert first[0] == Reply("語\n1", "length", "hm", [1], [2])


def test_another_model_or_sampling_is_another_call(tmp_path):
    replay_calls(tmp_path / "j", [1])
    assert replay_calls(tmp_path / "j", [1], identity="with adapter")[1] == [1]
    assert replay_calls(tmp_path / "j", [1], sampling=Sampling(6))[1] == [1]


@given(st.floats(0, 1))
def test_partial_last_line_loses_only_itself(tmp_path_factory, share):
    path = tmp_path_factory.mktemp("journal") / "j"
    whole, _ = replay_calls(path, range(4))
    kept = path.read_bytes()[: int(share * path.stat().st_size)]
    path.write_bytes(kept)
    assert replay_calls(path, range(4)) == (whole, list(range(kept.count(b"\n"), 4)))
    assert replay_calls(path, range(4)) == (whole, [])


def test_modified_record_is_ignored(tmp_path):
    whole, _ = replay_calls(tmp_path / "j", range(3))
    (tmp_path / "j").write_bytes((tmp_path / "j").read_bytes().replace(b"\\n1", b"\\n9"))
    assert replay_calls(tmp_path / "j", range(3)) == (whole, [1])


def test_only_failed_calls_are_repeated_on_request(tmp_path):
    replay_calls(tmp_path / "j", [0, 1], answer=lambda _, seed: "fine" * seed)
    assert replay_calls(tmp_path / "j", [0, 1], asks_again=lambda role, outcome: outcome == "empty")[1] == [0]
    assert replay_calls(tmp_path / "j", [0, 1])[0][0].text


def test_second_writer_is_rejected(tmp_path):
    async def run_calls():
        async with Journal(tmp_path / "j"):
            with pytest.raises(BadInput, match="another process"):
                Journal(tmp_path / "j")

    asyncio.run(run_calls())
