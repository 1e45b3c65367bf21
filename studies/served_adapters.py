"""Serve each family's adapter with the kit's command line and the `vllm` on the PATH, and compare it with PEFT."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from studies.common import ROOT, report_study
from testbed.equality import compute_token_log_probabilities
from testbed.families import FAMILIES, SIZES
from testbed.mock_host import CPU_VLLM
from testbed.random_models import save_random_model
from testbed.servers import fetch_log_probabilities, wait_until_healthy
from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.config.settings import Training
from turnahead.engine.loading import load_model
from turnahead.errors import StageFailed
from turnahead.models.http.client import HttpModel, LocalServer
from turnahead.models.vllm import command
from turnahead.models.vllm.architecture import Architecture
from turnahead.models.vllm.placement import Allocation
from turnahead.system import processes
from turnahead.system.gpus import Gpu, list_gpus
from turnahead.training.layers import resolve_lora_targets

PROMPT, REPLY = [2], list(range(3, 42))
KEY = "study"
SHARE_OF_THE_EFFECT = 0.1
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}
"""vLLM's kernels take no narrower heads."""
_LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
FOR_VLLM = {
    "gemma4_text": {"global_head_dim": 64},
    "granitemoehybrid": {"mamba_d_head": 64, "num_local_experts": 0, "num_experts_per_tok": 0},
    "lfm2": {"conv_dim": 256, "block_dim": 256, "block_ff_dim": 256},
    "nemotron_h": {"mamba_head_dim": 64},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR,
}
"""What it needs besides: the names of the published configs, and sizes that its kernels for a CPU take."""
IN_BFLOAT16 = ("qwen3_5_text", "qwen3_next")
"""On a CPU, vLLM computes their recurrent layers in no other precision."""
BEYOND_A_CPU_BUILD = {"nemotron_h": "not served", "qwen3_next": "not served", "lfm2": "not compared"}
"""Any other family that is not compared fails the study, as do these on any other build."""


def save_adapter(directory: Path, adapter: Path) -> list[torch.Tensor]:
    """Save a random adapter on the kit's layers. Return the log-probabilities of REPLY without and with it."""
    model = load_model(directory, "float32", cpu_only=True)
    before = compute_token_log_probabilities(model, PROMPT, REPLY)
    targets = resolve_lora_targets(model, Training.model_fields["lora_targets"].default)
    tuned = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False)).eval()
    tuned.save_pretrained(adapter)
    return [before, compute_token_log_probabilities(tuned, PROMPT, REPLY)]


async def score_on_server(directory: Path, adapter: Path, dtype: str, log: Path) -> list[torch.Tensor] | None:
    """Return the same log-probabilities from vLLM, or None if it fails."""
    model, port = Model(name="base", context=128, dtype=dtype), processes.find_free_port()
    machine = Machine(connections=2, vllm_options=["--enforce-eager"])
    gpus = list_gpus()[:1] or [Gpu(0, "0", "CPU", 0, 0, "", (0, 0))]
    allocation, lora = Allocation(gpus, weights_share=0, gpu_share=0.2), command.Lora.from_adapters([adapter])
    words = command.build_arguments(directory, model, Architecture(), allocation, port, lora, machine)
    environment = command.build_environment(model, gpus, KEY) | CPU_VLLM
    with (
        log.open("w") as output,
        processes.run_process(["vllm", "serve", *words], environment, output, output) as process,
    ):
        if not wait_until_healthy(process, port):
            return None
        endpoint = Endpoint(url=f"http://127.0.0.1:{port}/v1")
        client = HttpModel("defender", endpoint, model, machine, server=LocalServer(KEY))
        try:
            return [
                torch.tensor(await fetch_log_probabilities(client, each, PROMPT, REPLY)) for each in (None, adapter)
            ]
        except StageFailed:
            return None
        finally:
            await client.close()


def compare_family(family: str, temporary_directory: Path) -> dict[str, Any]:
    directory = save_random_model(
        temporary_directory / "model", family, 64, **SIZES | FAMILIES[family] | WIDE | FOR_VLLM.get(family, {})
    )
    adapter, log = temporary_directory / "adapter", ROOT / f"served-{family}.log"
    before, after = save_adapter(directory, adapter)
    answers = asyncio.run(score_on_server(directory, adapter, "bfloat16" if family in IN_BFLOAT16 else "float32", log))
    if answers is None:
        return {"not served": processes.diagnose_log(log)}
    base, tuned = answers
    differences = {"base": base - before, "adapter": tuned - after, "effect": after - before}
    figures = {name: float(difference.abs().max()) for name, difference in differences.items()}
    if figures["base"] > SHARE_OF_THE_EFFECT * figures["effect"]:
        return {"not compared": f"without any adapter, this vLLM differs from transformers by {figures['base']:.2g}"}
    return figures


def is_within_tolerance(family: str, figures: dict[str, Any], version: str) -> bool:
    if "effect" in figures:
        return bool(figures["adapter"] < SHARE_OF_THE_EFFECT * figures["effect"])
    return version.endswith("+cpu") and BEYOND_A_CPU_BUILD.get(family) in figures


if __name__ == "__main__":
    ROOT.mkdir(parents=True, exist_ok=True)
    found = {}
    for each in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            found[each] = compare_family(each, Path(scratch))
        print(each, found[each], file=sys.stderr)
    version = subprocess.run(["vllm", "--version"], capture_output=True, text=True, check=True).stdout.split()[-1]
    all_hold = all(is_within_tolerance(family, figures, version) for family, figures in found.items())
    report_study("served_adapters", {"vllm": version} | found, all_hold)
