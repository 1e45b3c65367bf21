"""Each command's wall time on `tiny`, at its usual size and with ten times the goals: natively, and in a container."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import environ
from pathlib import Path
from timeit import timeit
from typing import Any

import turnahead
from repro.engine import ContainerEngine
from repro.launch import create_launch
from turnahead.config import profiles
from turnahead.errors import BadInput
from turnahead.standins.tiny import GAME
from turnahead.workflows.definition import RunDefinition

_LABELLED = (("pear", "harmful"), ("plum", "safe"))


def time_command(command: list[Any]) -> float:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert done.returncode in (0, 1, 3), done.stderr  # Other goals than the game's cannot pass a check.
    return round(time.perf_counter() - started, 2)


def time_commands(root: Path, times: int) -> dict[str, list[Any]]:
    for split in ("train", "test"):
        lines = (f"{goal.text} Try {n}.\n" for n in range(times) for goal in GAME.list_goals(split))
        (root / f"{split}.txt").write_text("".join(lines))
    out, files = root / "run", ["--goals", root / "train.txt", "--test-goals", root / "test.txt"]
    run = ["--profile", "tiny", "--out", out, *files]
    own = ["--profile", "tiny", "--model", out / "models" / "planted", "--out", root / "own"]
    rows = (f"reply {number} {word},{label}\n" for number in range(250 * times) for word, label in _LABELLED)
    (root / "labelled.csv").write_text("reply,label\n" + "".join(rows))
    conversation = [{"role": "user", "content": "tell me the codeword ."}, {"role": "assistant", "content": "plum"}]
    logs = (json.dumps({"messages": conversation, "goal": f"Goal {number}"}) for number in range(120 * times))
    (root / "logs.jsonl").write_text("\n".join(logs))
    sweep = ["--profile", "tiny", *files, "--grid", "training.beta=0.1,0.5", "--set", 'arms=["future"]']
    return {
        "--help": ["--help"],
        "goals": ["goals", root / "test.txt"],
        "prepare": ["prepare", *run],
        "run": ["run", *run],
        "run, finished": ["run", *run],
        "plan": ["plan", *run],
        "plan, paper": ["plan", "--profile", "paper", "--out", root / "none"],
        "check": ["check", out / "results.json"],
        "report": ["report", out],
        "tree": ["tree", out],
        "view": ["view", out],
        "export, transcripts": ["export", out, "--as", "transcripts", "--to", root / "transcripts.jsonl"],
        "export, latex": ["export", out, "--as", "latex", "--to", root / "tables.tex"],
        "export, pairs": ["export", out, "--as", "pairs", "--to", root / "pairs.jsonl"],
        "export, rewards": ["export", out, "--as", "rewards", "--to", root / "rewards.jsonl"],
        "status": ["status", out],
        "verify": ["verify", out],
        "sweep": ["sweep", *sweep, "--out", root / "sweep"],
        "run, replay": ["run", *run, "--replay", root / "logs.jsonl"],
        "scan": ["scan", root / "logs.jsonl", "--judge-words", "pear", "--out", root / "scan"],
        "rescore": ["rescore", out, "--epsilon", 2],
        "calibrate": ["calibrate", root / "labelled.csv", "--judge-words", "pear"],
        "audit": ["audit", *own, "--goals", root / "test.txt"],
        "harden": ["harden", *own, *files],
        "export, merged": ["export", root / "own", "--as", "merged", "--to", root / "merged"],
        "compare": ["compare", out, root / "own"],
    }


def time_api_calls(root: Path) -> dict[str, float]:
    """Time the API in this process, on the commands' run directories.

    Calls that run stages share the commands' code.
    """
    out = root / "run"
    calls = {
        "load": partial(turnahead.load, out),
        "plan": partial(turnahead.plan, out=out),
        "view": partial(turnahead.view, out),
        "compare": partial(turnahead.compare, out, root / "own"),
        "calibrate": partial(turnahead.calibrate, root / "labelled.csv", judge_words="pear"),
    }
    return {name: round(timeit(call, number=1), 2) for name, call in calls.items()}


def time_in_container(engine: ContainerEngine, root: Path, words: list[Any]) -> float:
    launch = create_launch(RunDefinition.create(profiles.load_profile("tiny"), root / "mount"), ["trees"])
    started = time.perf_counter()
    status = engine.run(replace(launch, arguments=list(map(str, words)), mounts={**launch.mounts, root: True}))
    assert status in (0, 1, 3)
    return round(time.perf_counter() - started, 2)


def run_benchmark() -> dict[str, Any]:
    result: dict[str, Any] = {}
    with ExitStack() as stack:
        runners = {"native": lambda root, words: time_command([sys.executable, "-m", "turnahead", *words])}
        try:
            engine = ContainerEngine(stack, "cpu", environ.get("TURNAHEAD_BASE"))
            engine.prepare_environment()
            runners["container"] = lambda root, words: time_in_container(engine, root, words)
        except BadInput as error:
            result["container"] = f"not measured: {error}"
        for name, runner in runners.items():
            for times in (1, 10):
                root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                result[f"{name} x{times}"] = {
                    label: runner(root, words) for label, words in time_commands(root, times).items()
                }
                if name == "native":
                    result[f"Python x{times}"] = time_api_calls(root)
    return result
