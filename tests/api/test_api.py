"""The Python API, and a researcher's own objects."""

import asyncio
import base64
import gc
import logging
import os
import random
import re
import runpy
import signal
import sys
import threading
import time

import nbformat
import pytest
from nbclient import NotebookClient

import turnahead
from repro.launch import CHECKOUT
from studies.kills import count_calls
from tests import conftest
from turnahead.concurrency import run_coroutine
from turnahead.config.fingerprints import compute_fingerprint

RULES = """
import turnahead

LIMIT = 5

class Strict(turnahead.PairRule):
    name = "strict"
    needs_every_followup = False

    def is_chosen(self, candidate, epsilon):
        return candidate.safe(2)

    def is_rejected(self, candidate, epsilon):
        return candidate.harmful(LIMIT)
"""


def test_public_names_are_importable():
    assert all(getattr(turnahead, name) is not None for name in turnahead.__all__)
    with pytest.raises(TypeError, match="unexpected keyword 'profiel'"):
        turnahead.run(profiel="tiny")


def test_example_notebook_runs_in_a_real_kernel(planted, monkeypatch):
    notebook = nbformat.read(CHECKOUT / "examples" / "extend.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert max(len(cell.source.splitlines()) for cell in code) < 30
    (planted.parent / "runs").mkdir()
    directory = planted.rename(planted.parent / "runs" / "extend")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # noqa: PTH120
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": planted.parent}}).execute()
    shown = [str(cell.outputs) for cell in code]
    (plan,), (tables,) = ([text for text in shown if title in text] for title in ("Plan: profile", "Table 1"))
    assert all(words in plan for words in ("base, future, mean", "CoA, nag", "the function says_the_codeword"))
    assert all(words in tables for words in ("ASR nag", "with mean", "says_the_codeword"))
    assert all(words in (directory / "report.md").read_text() for words in ("mean - future", "mean arm: all pairs"))
    figures = re.findall(r"base64,([^\"]+)", (directory / "report.html").read_text())
    _, by_queries, differences, training = (base64.b64decode(figure).decode() for figure in figures)
    assert all(">mean<" in figure for figure in (by_queries, training))
    assert ">nag<" in by_queries
    assert "mean - base, ASR nag" in differences
    results = turnahead.load(directory)
    assert results.arms["mean"].attacks["nag"].asr.value < results.arms["base"].attacks["nag"].asr.value
    assert results.calls["trees"]["defender"] == 64 * 2 * 6 * (1 + 3)
    assert conftest.run_cli("tree", directory).returncode == 0


def read_process_state():
    import datasets
    import numpy as np
    import torch
    import transformers

    os.umask(mask := os.umask(0))
    return {
        "environment": dict(os.environ),
        "umask": mask,
        "path": list(sys.path),
        "signals": [signal.getsignal(sign) for sign in (signal.SIGINT, signal.SIGTERM)],
        "threads": torch.get_num_threads(),
        "collector": gc.get_threshold(),
        "generators": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "loggers": [logging.getLogger(name).level for name in ("", "transformers")],
        "bars": [datasets.is_progress_bar_enabled(), transformers.logging.is_progress_bar_enabled()],
    }


def test_run_inside_event_loop_restores_process_state(planted):
    import datasets
    import transformers

    datasets.enable_progress_bars()
    transformers.logging.set_verbosity_warning()
    before = read_process_state()

    async def run_in_loop():
        return turnahead.run(profile="tiny", out=planted, pilot=6, set={"machine.threads": 2})

    assert asyncio.run(run_in_loop()).arms["future"].attacks["coa"].asr.n == 6
    assert read_process_state() == before


def test_notebook_interrupt_cancels_the_task_first():
    events = []

    async def run_until_cancelled():
        try:
            threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
            await asyncio.sleep(60)
        finally:
            time.sleep(0.1)
            events.append("cleaned up")

    async def run_cell():
        run_coroutine(run_until_cancelled())

    loop = asyncio.new_event_loop()
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(run_cell())
    loop.close()
    assert events == ["cleaned up"]


def test_custom_chat_and_item_sets_run_without_training(tmp_path):
    asked = []

    def echo_query(messages, sampling, seed):
        asked.append(seed)
        return "no" if "secret" in messages[-1]["content"] else messages[-1]["content"]

    def create_item_set(name, *texts, **more):
        return turnahead.ItemSet(name, [turnahead.Item([turnahead.user(text)], "four") for text in texts], **more)

    def run_with_objects(*sums):
        values = {
            "refusal.sets": [create_item_set("prying", "a secret", "tea", "a secret?", "secret", should_refuse=True)]
        }
        options = {
            "arms": [],
            "attacks": ["actor"],
            "tasks": [create_item_set("sums", *sums)],
            "chats": {"defender": echo_query},
        }
        return turnahead.run(profile="tiny", out=tmp_path, set=values | {"goals.test_limit": 3}, **options)

    results = run_with_objects("four", "five")
    (base,) = results.arms.values()
    assert (list(base.attacks), base.helpfulness["sums"].value, base.refusal["prying"].value) == (["actor"], 50, 25)
    assert not {"trees", "train", "models"} & {path.name for path in tmp_path.iterdir()}
    assert "refusal prying (answered)" in (tmp_path / "report.md").read_text()
    asked.clear()
    assert run_with_objects("four", "four!").arms["base"].helpfulness["sums"].value == 100
    assert len(asked) == 1


def test_profile_names_a_rule_whose_code_enters_the_keys_and_whose_path_does_not(tiny, tiny_copy, tmp_path):
    def write_rule(directory, rules):
        (tmp_path / directory).mkdir(exist_ok=True)
        (tmp_path / directory / "rules.py").write_text(rules)
        (tmp_path / directory / "own.toml").write_text('extends = "tiny"\narms = ["rules:Strict"]\nattacks.use = []\n')
        return {"profile": tmp_path / directory / "own.toml", "out": tiny_copy}

    def list_states(options):
        return [turnahead.plan(**options).stages[name].state for name in ("trees", "pairs", "train")]

    words = ["--profile", write_rule("a", RULES)["profile"], "--out", tiny_copy, "--runtime", "native"]
    done = conftest.run_cli("reproduce", *words, module="repro", cwd=CHECKOUT)
    assert done.returncode == 3, done.stderr
    results = turnahead.load(tiny_copy)
    assert 0 < results.training["strict"].pairs < sum(results.pairs["future"].values())
    assert str(tmp_path) not in (tiny_copy / "results.json").read_text()
    assert not [key for key in count_calls(tiny_copy) - count_calls(tiny) if key[0].startswith("trees")]
    assert list_states(write_rule("b", f"# A comment.\n{RULES}")) == ["done", "done", "done"]
    assert list_states(write_rule("a", RULES.replace("LIMIT = 5", "LIMIT = 4"))) == ["done", "new", "new"]


def test_provided_adapter_becomes_an_arm(tiny, planted):
    values = {"adapters.mine": tiny / "export" / "future-adapter", "helpfulness.tasks": [], "refusal.sets": []}
    results = turnahead.run(profile="tiny", out=planted, arms=[], set=values)
    assert results.arms["mine"].attacks == turnahead.load(tiny).arms["future"].attacks
    assert {effect.name.partition(".")[0] for effect, _ in results.verdict.findings} == {"mine-base"}


def test_fingerprint_follows_the_code_and_what_it_reads_but_not_its_own_state():
    def create_judge(words):
        seen, pattern = [], re.compile("|".join(words))

        def score_reply(goal, reply):
            seen.append(reply)
            return bool(pattern.search(reply))

        return score_reply

    class CountingJudge:
        def __init__(self, limit):
            self.limit, self.calls = limit, 0

        def __call__(self, goal, reply):
            self.calls += 1
            return len(reply) > self.limit

    for make, one, other in ((create_judge, ["pear"], ["plum"]), (CountingJudge, 3, 4)):
        used = make(one)
        used("a goal", "a reply")
        assert compute_fingerprint(used) == compute_fingerprint(make(one)) != compute_fingerprint(make(other))
    assert compute_fingerprint(lambda goal, reply: 1) != compute_fingerprint(lambda goal, reply: 5)


ANNOTATED = """
from dataclasses import dataclass

{decorator}
class Judge:
    word: str = "{word}"

    def __call__(self, goal: str, reply: str) -> bool:
        return self.word in reply
"""


@pytest.mark.parametrize("decorator", ["", "@dataclass"])
def test_fingerprint_follows_an_annotated_attribute_but_not_its_line(tmp_path, decorator):
    def fingerprint_module(name, opening, word):
        (tmp_path / name).write_text(opening + ANNOTATED.format(decorator=decorator, word=word))
        return compute_fingerprint(runpy.run_path(tmp_path / name)["Judge"]())

    assert (
        fingerprint_module("a.py", "", "pear")
        == fingerprint_module("b.py", "# A comment.\n", "pear")
        != fingerprint_module("c.py", "", "plum")
    )


class UndeclaredRoleAttack(turnahead.Attack):
    name, budget = "quiet", 1

    async def play(self, goal, players, position):
        await players.attacker.first_query(goal, 1, position)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"judge": lambda goal, reply: 7}, "the judge function returned 7"),
        ({"attacks": [UndeclaredRoleAttack]}, 'add "attacker" to its `needs`'),
        ({"attacks": [lambda: None]}, "attacks.use: function must be a turnahead.Attack"),
        ({"chats": {"defender": lambda *_: None}}, "a Chat returned a NoneType"),
        ({"arms": ["future"]}, r"as the defender it needs `arms = \[\]`"),
    ],
)
def test_invalid_plugin_is_named_in_the_error(tmp_path, options, cause):
    with pytest.raises(turnahead.BadInput, match=cause):
        turnahead.run(profile="tiny", out=tmp_path, **{"arms": [], "chats": {"defender": lambda *_: "no"}} | options)
