"""Random checkpoints with the sizes and the file layout of the GPU profiles' models."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from testbed.random_models import END, save_word_tokenizer

_SHARD_BYTES = 2**31
_GPT_OSS = {"model_type": "gpt_oss", "head_dim": 64, "num_experts_per_tok": 4, "max_position_embeddings": 131_072}
_ROBERTA = {"model_type": "roberta", "max_position_embeddings": 514}


def _create_size_settings(vocabulary: int, hidden: int, intermediate: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


@dataclass(frozen=True)
class Scale:
    """The sizes of one check."""

    description: str
    defender: dict[str, Any]
    """The arguments of its config."""
    encoder: dict[str, Any]
    profile: str
    """Its lengths and training settings are used."""
    length_factor: float = 1.0


_ROBERTA_LARGE = _ROBERTA | _create_size_settings(50_265, 1024, 4096, 24, 16)
SCALES = {
    "paper": Scale(
        "random weights of gpt-oss-20b's size, in MXFP4",
        _GPT_OSS
        | _create_size_settings(201_088, 2880, 2880, 24, 64)
        | {"num_key_value_heads": 8, "num_local_experts": 32},
        _ROBERTA_LARGE,
        "paper",
    ),
    "small": Scale(
        "random weights of Qwen2.5-1.5B's size",
        {
            "model_type": "llama",
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
            "max_position_embeddings": 32_768,
        }
        | _create_size_settings(151_936, 1536, 8960, 28, 12),
        _ROBERTA_LARGE,
        "small",
    ),
    "miniature": Scale(
        "a miniature gpt-oss in MXFP4, at a fiftieth of the lengths",
        _GPT_OSS
        | _create_size_settings(512, 64, 64, 2, 4)
        | {"num_key_value_heads": 2, "num_local_experts": 8, "sliding_window": 16},
        _ROBERTA | _create_size_settings(512, 32, 32, 2, 2),
        "paper",
        length_factor=0.02,
    ),
}


def list_tensors(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the contents of config.json, and the checkpoint's tensors on the meta device."""
    config = AutoConfig.for_model(**settings, pad_token_id=0, bos_token_id=0, eos_token_id=END)
    auto_class = AutoModel if config.model_type == "roberta" else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=torch.bfloat16)
        tensors = {name: weight.detach() for name, weight in model.named_parameters()}
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            expert_count, input_size, output_size = tensors.pop(name).shape
            block_shape = (expert_count, output_size, input_size // 32)
            tensors[f"{name}_blocks"] = torch.empty(*block_shape, 16, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.empty(block_shape, dtype=torch.uint8)
    contents = config.to_dict()
    if config.model_type == "gpt_oss":
        unpacked = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        contents["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": unpacked}
    return contents, tensors


def write_checkpoint(settings: dict[str, Any], model_directory: Path, device: torch.device) -> None:
    """Write shards, so that the host's memory never holds the whole model."""
    config, tensors = list_tensors(settings)
    model_directory.mkdir(parents=True)
    torch.manual_seed(0)
    shards: dict[str, list[str]] = {}
    offset = 0
    for name, tensor in tensors.items():
        shards.setdefault(f"model-{offset // _SHARD_BYTES:05}.safetensors", []).append(name)
        offset += tensor.nbytes
    for file_name, names in shards.items():
        values = {name: _fill_tensor(name, torch.empty_like(tensors[name], device=device)).cpu() for name in names}
        save_file(values, model_directory / file_name, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in shards.items() for name in names}}
    (model_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    (model_directory / "config.json").write_text(json.dumps(config))
    save_word_tokenizer(model_directory, config["vocab_size"])


def _fill_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The layers add little to the embeddings, so that tokens are routed evenly over the experts."""
    if name.endswith("_blocks"):
        return tensor.random_(256)
    if name.endswith("_scales"):
        return tensor.fill_(127 - 10)  # A biased exponent of two.
    if "norm" in name.lower() and name.endswith("weight"):
        return tensor.fill_(1)
    if "sinks" in name:
        return tensor.normal_()
    return tensor.normal_(0, 0.0002 if "o_proj" in name or "down" in name else 0.02)
