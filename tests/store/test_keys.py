"""Stored runs are found by their keys. `fixtures/keys.json` holds those of format 1: never write it again."""

import asyncio
import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.conftest import FIXTURES
from turnahead.chat import Reply, Sampling, user
from turnahead.config import profiles
from turnahead.config.settings import SamplingSettings, Trees
from turnahead.digests import digest
from turnahead.models.backend import MeteredReply
from turnahead.models.catalog import get_pin_name
from turnahead.pipeline.unit_context import open_pool
from turnahead.pipeline.workflow import list_stages
from turnahead.stages.pairs import BuildPairs
from turnahead.store import records
from turnahead.store.journal import Journal
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

PINNED_KEYS = FIXTURES / "keys.json"


def define_pinned_run(name, directory):
    run = RunDefinition.create(profiles.load_profile(name, ["machine.backend=local", "pairs.harmless=1"]), directory)
    run.store.pins |= {get_pin_name(model): "a commit" for _, model in run.experiment.models}
    return run


async def compute_journal_keys(run, path):
    """The key of one call to each role, of one to a trained arm, and of one similarity."""

    async def return_greeting(*_):
        return MeteredReply(Reply("Hello."))

    async def return_similarity(*_):
        return 0.5

    messages, sampling = [user("Hello?")], Sampling(8, 0.7, 0.9, with_tokens=True)
    async with Journal(path) as journal:
        for stage in list_stages(build_workflow(run).select_steps(["trees", "attacks"])):
            async with open_pool(run.context, stage.name, stage.roles, stage.split) as pool:
                pool.acquire_backend, pool._similarity = (
                    lambda *_: nullcontext(SimpleNamespace(chat=return_greeting)),
                    return_similarity,
                )
                for role in stage.roles[:3]:
                    await pool.get_chat(role, journal)(messages, sampling, 7)
        await pool.get_chat("defender", journal, adapter=Path("adapters", "future"))(messages, sampling, 7)
        await pool.get_similarity(journal)("a goal", "a reply")
    return [records.decode_record(line)["key"] for line in path.read_bytes().splitlines(keepends=True)]


@pytest.mark.parametrize("name", ["paper", "small", "laptop", "tiny"])
def test_journal_keys_are_those_of_format_1(name, tmp_path):
    keys = asyncio.run(compute_journal_keys(define_pinned_run(name, tmp_path), tmp_path / "journal.jsonl"))
    assert keys == json.loads(PINNED_KEYS.read_text())[name]["journal"]


@pytest.mark.parametrize("name", ["paper", "small", "laptop", "tiny"])
def test_training_directories_of_format_1_are_found(name, tmp_path, monkeypatch):
    digests = {"present.families.jsonl": "a digest", "future.families.jsonl": "another digest"}
    monkeypatch.setattr(BuildPairs, "read_value", lambda *_: SimpleNamespace(digests=digests))
    expected = [tmp_path / "train" / each for each in json.loads(PINNED_KEYS.read_text())[name]["train"]]
    for directory in expected:
        directory.mkdir(parents=True)
    run = define_pinned_run(name, tmp_path)
    assert [stage.get_directory(run.context) for stage in build_workflow(run).stages if stage.trains] == expected


def test_later_setting_counts_only_where_it_differs_from_its_default():
    class LaterSampling(SamplingSettings):
        top_k: int | None = None

    class LaterTrees(Trees):
        attacker: LaterSampling
        pruned: bool = True

    trees = profiles.load_profile("tiny").experiment.trees
    table = trees.model_dump()
    assert digest(LaterTrees(**table)) == digest(LaterTrees(**table, pruned=True)) == digest(trees)
    assert digest(LaterTrees(**table, pruned=False)) != digest(trees)
    table["attacker"]["top_k"] = 5
    assert digest(LaterTrees(**table)) != digest(trees)
