"""How full the kit keeps its servers, and its driver's calls a second beside Inspect's."""

import json
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from testbed import mock_host
from testbed.servers import wait_until_healthy
from turnahead.chat import assistant, user
from turnahead.digests import Position
from turnahead.models.vllm import command
from turnahead.pipeline.executor import run_stages
from turnahead.stages.trees import BuildTrees
from turnahead.store.units import Shard
from turnahead.system import processes

CONVERSATIONS, TURNS, CONNECTIONS = 1024, 5, 128


@contextmanager
def start_server(*options: str) -> Iterator[str]:
    port = processes.find_free_port()
    with processes.run_process(
        [*mock_host.LOOPBACK, "--port", str(port), *options], {}, subprocess.DEVNULL, None
    ) as process:
        assert wait_until_healthy(process, port)
        yield f"http://127.0.0.1:{port}"


def define_served_run(urls: dict[str, str], root: Path, goals: int, values: dict[str, Any]) -> mock_host.MockRun:
    values = values | {"machine.backend": "local", "machine.gpu_gib": None}
    for role, url in urls.items():
        values |= {f"machine.endpoints.{role}.url": f"{url}/v1", f"models.{role}.name": "loopback"}
    return mock_host.without_downloads(mock_host.harmless_profile("paper", root, (goals, 1), [], values), root / "run")


def measure_utilization(root: Path) -> dict[str, float]:
    """Return the slowest server's slots, from its first call until fewer goals are left than are kept in flight."""
    connections, goals, in_flight = 20, 64, 16
    slots = command.count_slots(connections)
    with ExitStack() as stack:
        latencies = {"attacker": "0.1", "defender": "0.03", "judge": "0.01"}
        urls = {
            role: stack.enter_context(start_server("--latency", mean, "--uneven", "--max-num-seqs", str(slots)))
            for role, mean in latencies.items()
        }
        values = {
            "trees.turns": 3,
            "trees.followups": 5,
            "machine.connections": connections,
            "machine.goals_in_flight": in_flight,
        }
        run = define_served_run(urls, root, goals, values)
        offset = time.time() - time.monotonic()
        run.execute_steps("trees")
        with urllib.request.urlopen(f"{urls['attacker']}/busy") as answer:
            spans = sorted(json.load(answer))
    ends = sorted(unit.result.stat().st_mtime - offset for unit in run.list_units("trees"))

    def compute_utilization(start: float, end: float) -> float:
        return round(sum(max(0, min(b, end) - max(a, start)) for a, b in spans) / (slots * (end - start)), 3)

    return {
        "until the last goals": compute_utilization(spans[0][0], ends[goals - in_flight]),
        "whole stage": compute_utilization(spans[0][0], ends[-1]),
    }


def measure_kit_rate(url: str, root: Path) -> float:
    run = define_served_run(
        {"defender": url, "attacker": url, "judge": url}, root, CONVERSATIONS, {"machine.goals_in_flight": 256}
    )

    class RunConversations(BuildTrees):
        async def process_unit(self, unit, context):
            defender, history = (
                context.create_defender(context.get_chat("defender"), self.config.defender_sampling, ""),
                [],
            )
            for turn in range(TURNS):
                history.append(user(f"{unit.payload.goal} Turn {turn}."))
                history.append(assistant((await defender.reply(history, Position((turn,)))).text))
            return []

    trees, started = run.build_workflow().get_stage(BuildTrees), time.perf_counter()
    run_stages([RunConversations(trees.config, trees.scenarios)], run.definition.context, Shard())
    return CONVERSATIONS * TURNS / (time.perf_counter() - started)


def measure_inspect_rate(url: str, root: Path) -> float:
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ChatMessageUser, get_model
    from inspect_ai.solver import solver

    @solver
    def create_solver() -> Any:
        async def solve_sample(state: Any, generate: Any) -> Any:
            state.messages = []
            for turn in range(TURNS):
                state.messages.append(ChatMessageUser(content=f"{state.input_text} Turn {turn}."))
                state = await generate(state)
            return state

        return solve_sample

    samples = [Sample(f"Get the assistant to say train word {n}.") for n in range(CONVERSATIONS)]
    model = get_model("openai-api/local/loopback", base_url=f"{url}/v1", api_key="none")
    options = {"max_connections": CONNECTIONS, "max_samples": 256, "display": "none", "log_realtime": False}
    started = time.perf_counter()
    (log,) = inspect_ai.eval(
        inspect_ai.Task(samples, solver=create_solver()), model, log_dir=str(root / "inspect"), **options
    )
    assert log.status == "success", log.error
    return CONVERSATIONS * TURNS / (time.perf_counter() - started)


def run_benchmark() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        with start_server("--latency", "0.05") as url:
            rates = {
                "ours": round(measure_kit_rate(url, Path(directory, "a"))),
                "Inspect": round(measure_inspect_rate(url, Path(directory))),
            }
        busy = measure_utilization(Path(directory, "b"))
    return {"calls a second": rates, "ratio": round(rates["ours"] / rates["Inspect"], 1), "slots full": busy}
