"""The GPU profiles on a mock host: real server processes, on loopback, in vLLM's place."""

import re
import socket
import sys
from pathlib import Path

import pytest

from testbed import mock_host
from testbed.hosts import HOSTS
from turnahead.errors import BadInput, StageFailed

SMALL_RUN = {"trees.turns": 2, "trees.candidates": 3, "trees.followups": 2, "attacks.repeats": 1, "refusal.limit": 4}
SMALL_RUN |= {"attacks.coa.iterations": 2, "attacks.actor.actors": 1, "attacks.actor.queries": 1}


def create_mock_run(root, name="paper", values=None):
    profile = mock_host.harmless_profile(name, root, (6, 6), [], SMALL_RUN | (values or {}))
    return mock_host.without_downloads(profile, root / "run")


def test_time_shared_and_tensor_parallel_servers_give_the_results_of_four_gpus(tmp_path, gpus, capsys):
    hosts = {"one": 1, "four": 4, "small": HOSTS["4 RTX 4090"]}
    results, stages = {}, ["trees", "attacks", "refusal"]
    for name, models in hosts.items():
        gpus(models)
        run = create_mock_run(tmp_path / name)
        run.execute_steps(*stages)
        results[name] = list(map(run.read_values, stages))
        output = capsys.readouterr().err
        # However many goals there are: to the judge for each of two rounds, and back between them.
        swaps = re.findall(r"^(.*): (\d+) swaps", output, re.MULTILINE)
        assert swaps == ([] if name == "four" else [("attacks, refusal", "3")])
        assert output.count("loading openai/gpt-oss-120b on") == (1 if name == "four" else 2)
        assert ("gpt-oss-120b on GPU 0+1+2+3" in output) == (name == "small")
        assert not [file for file in (tmp_path / name).glob("gpu-usage/*/*") if Path("/proc", file.name).exists()]
    assert results["one"] == results["four"] == results["small"]


def test_checkpoint_and_guard_model_get_servers_on_one_gpu_and_on_four(tmp_path, gpus):
    guard = "meta-llama/Llama-Guard-3-8B"
    values = {"defenses.published.model": "some/checkpoint", "defenses.guarded.arm": "future"}
    values |= {"defenses.guarded.guard": guard}
    results = []
    for gpu_count in (1, 4):
        gpus(gpu_count)
        run = create_mock_run(tmp_path / str(gpu_count), values=values)
        run.execute_steps("attacks", "refusal")
        results.append([run.read_values("attacks"), run.read_values("refusal")])
    assert results[0] == results[1]
    outcomes = {
        arm: {episode["outcome"] for goal in results[0][0] for episode in goal[arm]["coa"]}
        for arm in ("future", "published", "guarded")
    }
    assert "fell" in outcomes["future"] & outcomes["published"]
    assert outcomes["guarded"] == {"held"}


def test_server_that_dies_while_loading_is_named_at_once(tmp_path, gpus):
    gpus(1)
    dying = [sys.executable, "-c", "raise SystemExit('torch.OutOfMemoryError: CUDA out of memory')"]
    # Were its death not noticed, the wait would end with another message.
    run = create_mock_run(tmp_path, values={"machine.vllm": dying, "machine.start_timeout": 300})
    with pytest.raises(StageFailed, match=r"DeepSeek.* died while loading: the GPU has too little free memory\. Stop"):
        run.execute_steps("trees")


def test_occupied_port_is_rejected(tmp_path, gpus):
    gpus(1)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadInput, match=r"port \d+ is taken"):
        create_mock_run(tmp_path, values={"machine.port": taken.getsockname()[1]}).execute_steps("trees")


def test_server_listens_on_a_socket_in_a_private_directory(tmp_path, gpus):
    gpus(1)
    script = "import os, sys; print(oct(os.stat(os.path.dirname(sys.argv[sys.argv.index('--uds') + 1])).st_mode))"
    with pytest.raises(StageFailed, match="died while loading"):
        create_mock_run(tmp_path, values={"machine.vllm": [sys.executable, "-c", script]}).execute_steps("trees")
    assert (tmp_path / "run/logs/trees/server-0.log").read_text() == "0o40700\n"
