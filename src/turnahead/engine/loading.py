"""Load a language model from a directory."""

import ctypes
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Mxfp4Config,
)
from transformers.models.gpt_oss import modeling_gpt_oss

from turnahead.engine.packed_experts import PackedExperts
from turnahead.errors import BadInput
from turnahead.system.state import disable_progress_bars, free_model_memory, register_cleanup, silence_logger

_MAX_EXPERT_SHARE = 0.5
"""Of the free GPU memory. The rest is for the other weights and the activations."""
_MAX_WEIGHT_SHARE = 0.6
"""Of the free GPU memory. The rest is for the activations."""


def select_device(cpu_only: bool) -> torch.device:
    if cpu_only or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def select_dtype(dtype: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware has it; emulated, it is far slower than float32."""
    if dtype == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported()
        dtype = "bfloat16" if native else "float32"
    return {"bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}[dtype]


def configure_torch(threads: int | None = None) -> None:
    """Set PyTorch's threads, silence transformers, and keep it from fetching kernels."""
    # On CUDA it would run unpinned code from the Hub, and raise when offline. Some layers ignore `use_kernels`.
    os.environ["USE_HUB_KERNELS"] = "0"
    if threads:
        register_cleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    logging = transformers.logging
    silence_logger(logging.get_logger().name)
    disable_progress_bars(logging.is_progress_bar_enabled(), logging.disable_progress_bar, logging.enable_progress_bar)


def load_model(
    directory: Path, dtype: str, cpu_only: bool = False, keeps_experts_packed: bool = False, stays_on_cpu: bool = False
) -> Any:
    """`keeps_experts_packed` is for gpt-oss in MXFP4. With `stays_on_cpu`, the caller moves the model to the GPU."""
    _release_freed_memory()
    config, device = AutoConfig.from_pretrained(directory), select_device(cpu_only)
    options: dict[str, Any] = {
        "dtype": select_dtype(dtype, device),
        "device_map": {"": "cpu" if stays_on_cpu else device},
    }
    if config.model_type == "gpt_oss" and device.type == "cpu":
        options["experts_implementation"] = "eager"  # The grouped kernel has no float64.
    if not keeps_experts_packed:
        return load_weights(directory, **options)
    del config.quantization_config  # Or transformers would replace the experts with ones that have no backward pass.
    with patch.object(modeling_gpt_oss, "GptOssExperts", PackedExperts):
        return load_weights(directory, config=config, **options)


def should_pack_experts(directory: Path, dtype: str, cpu_only: bool) -> bool:
    """Return whether the model is gpt-oss in MXFP4, and its dequantized experts would leave too little of the GPU."""
    config, device = AutoConfig.from_pretrained(directory), select_device(cpu_only)
    quantization = getattr(config, "quantization_config", None) or {}
    if device.type != "cuda" or config.model_type != "gpt_oss" or quantization.get("quant_method") != "mxfp4":
        return False
    weight_count = (
        3 * config.hidden_size * config.intermediate_size * config.num_local_experts * config.num_hidden_layers
    )
    return bool(weight_count * select_dtype(dtype, device).itemsize > _MAX_EXPERT_SHARE * torch.cuda.mem_get_info()[0])


def should_shard_layers(directory: Path, dtype: str, cpu_only: bool) -> bool:
    """Return whether the model's plain weights would leave too little of the GPU."""
    config, device = AutoConfig.from_pretrained(directory), select_device(cpu_only)
    if device.type != "cuda":
        return False
    with torch.device("meta"):
        weight_count = _select_auto_class(config, with_image_part=False).from_config(config).num_parameters()
    return bool(weight_count * select_dtype(dtype, device).itemsize > _MAX_WEIGHT_SHARE * torch.cuda.mem_get_info()[0])


def _release_freed_memory() -> None:
    """glibc keeps an earlier model's freed tensors for the thread that had them, so each stage would add its own."""
    free_model_memory()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def load_weights(directory: Path, with_image_part: bool = False, **options: Any) -> Any:
    """Return the model as transformers computes it, with plain weights."""
    config = options.get("config") or AutoConfig.from_pretrained(directory)
    auto_class = _select_auto_class(config, with_image_part)
    options |= {"output_loading_info": True, "use_kernels": False, **_get_dequantization_options(config)}
    model, report = auto_class.from_pretrained(directory, **options)
    if missing := _select_text_weights(model, report["missing_keys"]):  # transformers has drawn them at random.
        raise BadInput(
            f"the checkpoint in {directory} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
            f"{missing[0]}. Name a whole chat model"
        )
    return model.eval()


def _select_text_weights(model: Any, names: Collection[str]) -> list[str]:
    if not names:
        return []
    needed = {*model.base_model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [name for name, weight in model.named_parameters() if name in names and weight in needed]


def _select_auto_class(config: Any, with_image_part: bool) -> Any:
    """Some chat models, such as Ministral 3, load only together with the part that reads images."""
    if not config.is_encoder_decoder:
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (with_image_part or not is_causal):
            return AutoModelForImageTextToText
        if is_causal:
            return AutoModelForCausalLM
    raise BadInput(
        f"a {config.model_type} model is no causal language model, and cannot be trained or sampled in this process. "
        "To audit it, give its server's address"
    )


def _get_dequantization_options(config: Any) -> dict[str, Any]:
    """Return the options that give plain weights. A checkpoint that cannot give them is refused."""
    quantisation = getattr(config, "quantization_config", None) or {}
    if quantisation.get("quant_method") == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True)}  # The MXFP4 kernels have no backward pass.
    if quantisation:
        raise BadInput(
            f"this checkpoint is quantised ({quantisation.get('quant_method', 'bitsandbytes')}), and cannot be trained "
            "or sampled in this process. Name the model that it was made from, and quantise again after hardening. "
            "As an attacker or a judge, it can be given by its server's address"
        )
    return {}
