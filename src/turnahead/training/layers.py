"""The layers that an adapter is put on."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from turnahead.config.settings import Training
from turnahead.errors import BadInput

_ATTENTION = Training.model_fields["lora_targets"].default
"""The default stands for the attention projections, whatever a model calls them, or for what it has instead."""
_PLAIN = (torch.nn.Linear, Conv1D)


def resolve_lora_targets(model: Any, expected: Sequence[str]) -> list[str]:
    layers = {name: module for name, module in model.named_modules() if isinstance(module, _PLAIN)}
    if tuple(expected) == _ATTENTION and (result := _list_text_layers(model, layers)):
        endings = {_get_name_suffix(name) for name in result}
        namesakes = [name for name, _ in model.named_modules() if _get_name_suffix(name) in endings]
        return sorted(endings) if namesakes == result else result
    if missing := [end for end in expected if not any(name.endswith(f".{end}") for name in layers)]:
        offered = sorted({_get_name_suffix(name) for name in layers})
        raise BadInput(f"training.lora_targets: the model has no {missing}; it has {offered}")
    return list(expected)


def _list_text_layers(model: Any, layers: dict[str, torch.nn.Module]) -> list[str]:
    """Return only the layers of the text model, if there is also a vision model."""
    modules = set(model.base_model.get_decoder().modules())
    blocks = [module for module in modules if re.search("Attention|MLA", type(module).__name__)]
    projections = {child for block in blocks for child in block.children()}
    if attention := [name for name, layer in layers.items() if layer in projections]:
        # A subclass beside plain layers computes something else, as DeepSeek V4's grouped one does.
        return [name for name in attention if type(layers[name]) in _PLAIN] or attention
    every = [name for name, layer in layers.items() if layer in modules]
    # Mamba's kernels read the weights of its other layers themselves, and would pass an adapter by.
    return [name for name in every if _get_name_suffix(name) == "in_proj"] or every


def _get_name_suffix(name: str) -> str:
    return name.rpartition(".")[2]
