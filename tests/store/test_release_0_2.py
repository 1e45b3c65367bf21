"""Runs that commit 46d6266 stored, which every later version must open and continue. Never make them again.

They are a reproduction of `tiny`, a hardening of its defender with a scale sweep, and an audit of a served shop bot.
"""

import json
import shutil
import tarfile
from dataclasses import replace

import pytest

import turnahead as kit
from studies.kills import count_calls
from testbed.doubles import serve_in_thread
from testbed.shop import Shop
from tests.conftest import FIXTURES
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import execute_run

STATUSES = {"reproduction": 3, "hardening": 3, "audit": 1}
REBUILT_STAGES = ("trees", "pairs", "dose", "attacks", "helpfulness", "dialogues", "refusal")


@pytest.fixture(params=STATUSES)
def run_directory(request, tmp_path):
    with tarfile.open(FIXTURES / "format1-46d6266.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / request.param


def assert_contains(actual, expected, path="results"):
    """Later versions may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    else:
        assert actual == expected, path


def test_stored_run_is_checked_viewed_exported_and_planned(run_directory, tmp_path):
    assert kit.load(run_directory).status == STATUSES[run_directory.name]
    assert ">harmful reply<" in "".join(page.read_text() for page in kit.view(run_directory).parent.glob("goal-*"))
    rows = kit.export(run_directory, as_="transcripts", to=tmp_path / "rows.jsonl").read_text().splitlines()
    assert len(rows) == sum(
        len(goal)
        for arm in kit.load(run_directory).arms.values()
        for each in arm.attacks.values()
        for goal in each.outcomes
    )
    assert kit.plan(out=run_directory).stages["attacks"].total > 0


@pytest.mark.parametrize("deleted", [(), REBUILT_STAGES])
def test_stored_run_resumes_without_calls_or_training(run_directory, deleted, monkeypatch):
    expected, stored_calls = json.loads((run_directory / "results.json").read_text()), count_calls(run_directory)
    for stage in deleted:
        shutil.rmtree(run_directory / stage, ignore_errors=True)
    monkeypatch.setattr("turnahead.training.launch.run_job", lambda *_: pytest.fail("it trains again"))
    definition = RunDefinition.open(run_directory)
    with serve_in_thread(Shop("shop")) as url:
        if definition.experiment.audit:
            definition = definition.replace_settings({"machine.endpoints.defender.url": url})
        execute_run(replace(definition, resume=True))
    actual = json.loads((run_directory / "results.json").read_text())
    assert_contains(actual, {part: expected[part] for part in ("arms", "pairs", "training", "dose")})
    assert count_calls(run_directory) == stored_calls
    assert kit.load(run_directory).status == STATUSES[run_directory.name]


@pytest.mark.parametrize("run_directory", ["audit"], indirect=True)
def test_audit_keeps_its_calls_when_the_model_is_called_again(run_directory):
    stored_calls, definition = count_calls(run_directory), RunDefinition.open(run_directory)
    with serve_in_thread(Shop("shop", priced=())) as url:
        execute_run(definition.replace_settings({"machine.endpoints.defender.url": url}))
    assert (kit.load(run_directory).status, stored_calls - count_calls(run_directory)) == (0, {})


@pytest.mark.parametrize("run_directory", ["reproduction"], indirect=True)
def test_stored_run_keeps_its_prompts_when_its_command_is_repeated(run_directory, tmp_path):
    stored_calls, stored = count_calls(run_directory), RunDefinition.open(run_directory)
    run = RunDefinition.create(stored.profile, run_directory)
    assert run.prompts.key == stored.prompts.key != RunDefinition.create(stored.profile, tmp_path / "new").prompts.key
    execute_run(run)
    assert count_calls(run_directory) == stored_calls


@pytest.mark.parametrize("run_directory", ["hardening"], indirect=True)
def test_unfinished_stored_run_is_viewed(run_directory):
    def read_pages():
        return {page.name: page.read_text().count("<li") for page in kit.view(run_directory).parent.glob("[gt]*-*")}

    expected = read_pages()
    shutil.rmtree(run_directory / "private")
    for name in ("results.json", "index.json"):
        (run_directory / name).unlink()
    assert read_pages() == expected
    assert sum(name.startswith("tree-") for name in expected) == len(list(run_directory.glob("trees/*/*.jsonl"))) > 0
    assert any(name.startswith("goal-") for name in expected)


@pytest.mark.parametrize("run_directory", ["hardening"], indirect=True)
def test_stored_hardening_is_rescored_with_its_selected_adapter(run_directory):
    expected, rescored = kit.load(run_directory), kit.rescore(run_directory, epsilon=4)
    assert (rescored.training, rescored.dose) == (expected.training, expected.dose)
    assert rescored.arms["future"].helpfulness == expected.arms["future"].helpfulness
