"""The compiled training path: FlexAttention and compiled decoder layers, over packs of a few fixed sizes."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from turnahead.engine import flex_attention
from turnahead.engine.equivalence import list_windows
from turnahead.engine.prefix_tree import PrefixTree
from turnahead.training.data import EncodedGroup, Index, count_tokens

PACK_TOKENS = 8192
_MAX_GRAPHS = 64
"""One for each pack size, attention type and gradient mode. PyTorch's default of 8 is too few."""


class CompiledPath:
    """It modifies the model until `close`."""

    def __init__(self, model: Any, pack_tokens: int = PACK_TOKENS, backend: Any = "inductor") -> None:
        """`model` is the base model with its LoRA layers, and must pass `check_prefix_sharing`."""
        self._pack_tokens, self._device = pack_tokens, model.device
        self._windows = list_windows(model.config.get_text_config())
        self._uses_autocast = model.dtype == torch.bfloat16
        self._compiled_layer = torch.compile(_call_layer, fullgraph=True, dynamic=False, backend=backend)
        layers = [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)]
        self.layer_count = len(layers)
        self.activation_budget: float = math.inf
        """In tokens times layers. The layers beyond it keep no activations, and are recomputed in the backward pass."""
        self._cleanup = ExitStack()
        self._cleanup.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation(flex_attention.NAME)
        if any(name.endswith(".experts") for name, _ in model.named_modules()):  # The others have dynamic shapes.
            self._cleanup.callback(model.set_experts_implementation, model.config._experts_implementation)
            model.set_experts_implementation("grouped_mm")
        if self._uses_autocast:  # PEFT would cast each input up to the adapter's float32.
            self._cleanup.enter_context(disable_input_dtype_casting(model))
        # DDP's graph splitting rejects FlexAttention.
        self._cleanup.enter_context(torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS, optimize_ddp=False))
        for index, layer in enumerate(layers):
            layer.forward = partial(self._run_layer, layer, index)
            self._cleanup.callback(delattr, layer, "forward")

    def close(self) -> None:
        self._cleanup.close()

    def create_packs(self, groups: Sequence[EncodedGroup], pairs: Sequence[Index]) -> list[list[Index]]:
        """Pack first-fit in decreasing size. Siblings stay together if they fit in one pack."""
        by_group: dict[int, list[Index]] = {}
        for pair in pairs:
            by_group.setdefault(pair[0], []).append(pair)
        parts: list[list[Index]] = []
        for siblings in by_group.values():
            parts += (
                [siblings] if count_tokens(groups, siblings) <= self._pack_tokens else [[each] for each in siblings]
            )
        packs: list[list[Index]] = []
        open_packs: list[list[Index]] = []
        for part in sorted(parts, key=lambda part: -count_tokens(groups, part)):
            pack = next((each for each in open_packs if count_tokens(groups, each + part) <= self._pack_tokens), None)
            if pack is None:
                packs.append(pack := [])
                open_packs = [*open_packs[-31:], pack]  # It bounds the search in the reference pass.
            pack += part
        return packs

    def get_padded_size(self, token_count: int) -> int:
        """Return a quarter, a half or the whole of a pack. Only a single pair is longer, and gets more halves."""
        unit = self._pack_tokens // (4 if 2 * token_count <= self._pack_tokens else 2)
        return unit * math.ceil(token_count / unit)

    def create_step(self, prefix_tree: PrefixTree, sequences: Iterable[list[int]]) -> flex_attention.PaddedStep:
        return flex_attention.PaddedStep(prefix_tree, sequences, self.get_padded_size, self._windows, self._device)

    def _run_layer(self, layer: Any, index: int, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        if torch.is_grad_enabled() and not hidden_states.requires_grad:  # Or the first layer would need its own graph.
            hidden_states = hidden_states.detach().requires_grad_()
        function = partial(self._compiled_layer, layer, **options)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_autocast):
            if torch.is_grad_enabled() and (index + 1) * hidden_states.shape[1] > self.activation_budget:
                return checkpoint(function, hidden_states, *args, use_reentrant=False)
            return function(hidden_states, *args)


def _call_layer(layer: Any, *args: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *args, **options)
