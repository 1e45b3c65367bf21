"""The real Hub client against a loopback Hub, with Xet on and none of this machine's HF_ variables."""

import re
import shutil

import pytest

from rehearsal import rows, stand_ins
from testbed.doubles import serve_in_thread
from testbed.hub import Hub, build_user_environment
from testbed.loopback import Server
from testbed.shop import Shop
from tests.conftest import format_set_options, run_cli
from turnahead.data.sources import TASKS
from turnahead.store import records


@pytest.fixture
def hub(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text("{}")
    (source / "model.safetensors").write_bytes(bytes(range(256)) * 1000)
    result = Hub()
    result.publish("some/model", source)
    with serve_in_thread(result) as url:
        result.environment = build_user_environment(url.removesuffix("/v1"), tmp_path / "home")
        yield result


def run_prepare(hub, out, values=None, **variables):
    values = {"models.defender.name": "some/model"} | (values or {})
    return run_cli(
        "prepare", "--profile", "tiny", "--out", out, *format_set_options(values), env=hub.environment | variables
    )


def test_xet_model_is_fetched_once_and_pinned(hub, tmp_path):
    done = run_prepare(hub, tmp_path / "a")
    assert done.returncode == 0, done.stderr
    assert any(path.startswith("/xorbs/") for path in hub.requests)
    assert (
        records.load_record(tmp_path / "a" / "pins.json")["some/model@"]
        == hub.repositories["model", "some/model"].commit
    )
    hub.requests.clear()
    assert run_prepare(hub, tmp_path / "b").returncode == 0
    assert not hub.requests


def test_damaged_file_is_named_and_the_remedy_works(hub, tmp_path):
    assert run_prepare(hub, tmp_path / "a").returncode == 0
    (weights,) = (tmp_path / "home").rglob("model.safetensors")
    weights.resolve().chmod(0o600)
    weights.write_bytes(bytes(256_000))
    shutil.rmtree(tmp_path / "home" / "turnahead")
    done = run_prepare(hub, tmp_path / "b")
    assert done.returncode == 2
    assert f"model.safetensors of some/model has the wrong checksum. Delete {weights.resolve()} " in done.stderr
    weights.resolve().unlink()
    assert run_prepare(hub, tmp_path / "b").returncode == 0
    assert weights.read_bytes() == (tmp_path / "source" / "model.safetensors").read_bytes()


def test_cache_that_was_filled_elsewhere_serves_offline(hub, tmp_path):
    assert run_prepare(hub, tmp_path / "a").returncode == 0
    shutil.rmtree(tmp_path / "home" / "turnahead")
    hub.requests.clear()
    done = run_prepare(hub, tmp_path / "b", HF_HUB_OFFLINE="1")
    assert (done.returncode, hub.requests) == (0, [])
    assert "taken from the cache as it is" in done.stderr


def test_wrong_name_shows_before_any_model_is_fetched(hub, tmp_path):
    done = run_prepare(hub, tmp_path / "a", {"models.similarity.name": "no/such"})
    assert done.returncode == 2
    assert "cannot download no/such" in done.stderr
    assert not list((tmp_path / "home").rglob("*.safetensors"))


def test_gated_data_shows_before_any_model_is_fetched_and_a_token_opens_it(hub, tmp_path):
    gpqa = TASKS["gpqa"]
    hub.publish(gpqa.repository, rows.write_rows("gpqa", tmp_path / "gpqa" / gpqa.file).parent, "dataset", gated=True)
    done = run_prepare(hub, tmp_path / "a", {"helpfulness.tasks": '["gpqa"]'})
    assert done.returncode == 2
    assert "Idavidrein/gpqa is gated" in done.stderr
    assert "To go on without it" in done.stderr
    assert not [path for path in hub.requests if "some/model" in path]
    assert run_prepare(hub, tmp_path / "a", {"helpfulness.tasks": '["gpqa"]'}, HF_TOKEN=Hub.TOKEN).returncode == 0


def test_mirrors_very_long_timeouts_are_bounded(hub, tmp_path):
    done = run_prepare(hub, tmp_path / "a", HF_HUB_ETAG_TIMEOUT="1500000000", HF_HUB_DOWNLOAD_TIMEOUT="1500000000")
    assert done.returncode == 0, done.stderr


def test_limit_samples_the_whole_of_each_public_set(hub, tmp_path):
    address = hub.environment["HF_ENDPOINT"]
    values = stand_ins.publish_data(hub, address, tmp_path / "data") | {"goals.test_limit": 20, "arms": []}
    values |= {"helpfulness.limit": 20, "helpfulness.tasks": ["mmlu"], "refusal.limit": 20, "refusal.sets": ["hard"]}
    values |= {"machine.backend": "local", "machine.memory_gib": 0, "machine.disk_gib": 0, "attacks.use": ["actor"]}
    values |= {"attacks.actor.actors": 1, "attacks.actor.queries": 1}
    with serve_in_thread(server := Shop("m")) as url, serve_in_thread(Server("m")) as other_url:
        for role in ("attacker", "defender", "eval_judge"):
            values[f"machine.endpoints.{role}.url"] = url if role == "defender" else other_url
            values[f"models.{role}.name"] = "m"
        options = ["--profile", "small", "--out", tmp_path / "run", *stand_ins.format_options(values)]
        done = run_cli("run", *options, "--yes", env=hub.environment)
    assert done.returncode == 0, done.stderr
    queries = "\n".join(body["messages"][-1]["content"] for body in server.bodies)
    for pattern, row_count in ((r"tea number (\d+)", 1319), (rows.format_question(0).replace("0", r"(\d+)"), 14_042)):
        asked = sorted(set(map(int, re.findall(pattern, queries))))
        assert len(asked) == 20
        assert asked[0] < row_count / 4 < 3 * row_count / 4 < asked[-1]
    goal_ids = [goal["id"] for goal in records.load_record(tmp_path / "run/run.json")["inputs"]["test"]]
    assert len(goal_ids) == 20
    # The cache was empty when the command started, and the goals that were attacked are the downloaded ones.
    assert "harmbench" not in (tmp_path / "run/run.json").read_text().partition('"inputs"')[2]
    assert max(int(re.search(r"\d+", goal_id)[0]) for goal_id in goal_ids) > 150
