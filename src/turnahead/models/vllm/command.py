"""The command line and environment of a vLLM server."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.errors import BadInput
from turnahead.models.vllm.architecture import Architecture
from turnahead.models.vllm.placement import Allocation
from turnahead.system.gpus import Gpu, join_uuids
from turnahead.system.processes import ON_LOOPBACK

_LORA_RANKS = (8, 16, 32, 64, 128, 256)
_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
_MAX_WEIGHTS_SHARE = 0.75
"""Weights that fill more of a server's memory leave too little for vLLM's default batch (vllm#27508)."""
_TRITON_EXPERT_FORMATS = (None, "mxfp4", "fp8")


@dataclass(frozen=True)
class Lora:
    """What a server must have room for, to serve some adapters."""

    count: int
    rank: int
    layers: frozenset[str]

    @classmethod
    def from_adapters(cls, adapters: Iterable[Path]) -> Self:
        configs = [json.loads((adapter / "adapter_config.json").read_text()) for adapter in adapters]
        if any(isinstance(config["target_modules"], str) or config["r"] > _LORA_RANKS[-1] for config in configs):
            raise BadInput(f"vLLM needs an adapter to list its target_modules, and a rank of at most {_LORA_RANKS[-1]}")
        layers = {target.rpartition(".")[2] for config in configs for target in config["target_modules"]}
        return cls(len(configs), max(config["r"] for config in configs), frozenset(layers))

    @property
    def served_layers(self) -> list[str]:
        """The layers by their own names, and by those that they have in the models where vLLM fuses them."""
        return sorted(self.layers | {_FUSED[name] for name in self.layers if name in _FUSED})


def count_slots(connections: int) -> int:
    """Fewer than the connections, so that a request is already waiting at the server when a slot frees."""
    return max(1, connections * 4 // 5)


def build_arguments(
    model_directory: Path,
    model: Model,
    architecture: Architecture,
    allocation: Allocation,
    address: Path | int,
    lora: Lora | None,
    machine: Machine,
) -> list[str]:
    """Return what follows `vllm serve`. `address` is a Unix socket, or a port on loopback."""
    arguments = [str(model_directory), "--served-model-name", model.name, "--host", "127.0.0.1"]
    arguments += ["--uds" if isinstance(address, Path) else "--port", str(address)]
    arguments += ["--max-model-len", str(architecture.clamp_context(model.context))]
    arguments += ["--max-num-seqs", str(count_slots(machine.connections))]
    arguments += ["--enable-prefix-caching", "--disable-uvicorn-access-log"]
    arguments += ["--generation-config", "vllm"]  # Or the model's own top-k and penalties would apply unseen.
    if len(allocation.gpus) > 1:
        arguments += ["--tensor-parallel-size", str(len(allocation.gpus))]
    if allocation.gpu_share:
        arguments += ["--gpu-memory-utilization", str(allocation.gpu_share)]
    if allocation.weights_share > _MAX_WEIGHTS_SHARE:
        arguments += ["--max-num-batched-tokens", "1024"]
    if allocation.gpus[0].capability[0] == 10 and architecture.quantization in _TRITON_EXPERT_FORMATS:
        # vLLM's default there, FlashInfer's TRTLLM experts, downloads its kernels, and the stage has no network.
        arguments += ["--moe-backend", "triton"]
    if model.dtype != "auto":
        arguments += ["--dtype", model.dtype]
    if model.reasoning == "think":
        arguments += ["--reasoning-parser", "deepseek_r1"]
    if lora:
        rank = next(rank for rank in _LORA_RANKS if rank >= lora.rank)
        arguments += ["--enable-lora", "--max-loras", str(lora.count), "--max-lora-rank", str(rank)]
        # Or a mixture's experts would get LoRA too, which rules out their fastest kernels.
        arguments += ["--lora-target-modules", *lora.served_layers]
    return [*arguments, *machine.vllm_options]


def build_environment(model: Model, gpus: Sequence[Gpu], api_key: str) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": join_uuids(gpus),
        "VLLM_API_KEY": api_key,
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_SYSTEM_START_DATE": model.date,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It is compiled at each start, and seeded requests never use it.
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # For the models that vLLM runs through transformers.
        **ON_LOOPBACK,
    }
