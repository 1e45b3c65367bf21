"""Attention over a prefix tree: each token sees its ancestors, within the layer's window and beside its sinks.

It is registered with transformers as an attention implementation, and runs on PyTorch's fused kernel, block by
block, on a CPU and a GPU alike. No score tensor of the whole length is ever made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from turnahead.engine.prefix_tree import PrefixTree

NAME = "turnahead_prefix_tree"
_SINK_WIDTH = 8
"""Fused kernels want head sizes in multiples of 8."""


class KeyValueCache:
    """The keys, values and outputs of nodes that earlier steps computed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tensors: dict[object, Tensor] = {}

    def write_states(self, name: object, nodes: slice | Tensor, states: Tensor) -> Tensor:
        """Write the states of these nodes, and return those of all."""
        if name not in self.tensors:
            self.tensors[name] = states.new_empty((self.capacity, *states.shape[1:]))
        self.tensors[name][nodes] = states
        return self.tensors[name]

    def retain_nodes(self, nodes: Tensor) -> None:
        """Move the states of these nodes to the front, in their order."""
        for states in self.tensors.values():
            states[: len(nodes)] = states[nodes]


@dataclass(frozen=True)
class Layer:
    """What one layer asks of attention."""

    number: int
    scale: float
    window: int | None
    sinks: Tensor | None


class Attending(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The arguments and the result have the dimensions token, head and width."""


def build_model_inputs(
    step: Attending, tokens: list[int], positions: list[int], device: torch.device
) -> dict[str, Any]:
    ids, locations = torch.tensor([[tokens], [positions]], device=device)
    return {"input_ids": ids, "position_ids": locations, "use_cache": False, "prefix_tree_step": step}


def build_mask(distance: NDArray[np.int32], layer: Layer, query: Tensor, key: Tensor) -> Tensor:
    """`distance` says by block, query and key how far back the key is, and is negative where it is no ancestor."""
    visible = distance >= 0
    if layer.window:
        visible &= distance < layer.window
    hidden = torch.from_numpy(~visible).to(query.device)
    mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    if layer.sinks is not None:
        mask = functional.pad(mask, (0, 1))
    return mask.repeat_interleave(query.shape[-2] // key.shape[-2], 1)[:, None]


def attend_blocks(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """The arguments and the result have the dimensions block, token, head and width."""
    _, tokens, _, width = query.shape
    if layer.sinks is not None:
        # A sink is one more key, with no value, whose score is the head's own constant. An added feature gives
        # that score exactly, where the fused kernel has no argument for it.
        feature = (layer.sinks / layer.scale).to(query.dtype)[:, None].expand(*query.shape[:-1], 1)
        query = functional.pad(torch.cat([query, feature], -1), (0, _SINK_WIDTH - 1))
        key, value = (functional.pad(states, (0, _SINK_WIDTH, 0, 0, 0, 1)) for states in (key, value))
        key[:, -1, :, width] = 1
    # The heads that share keys go in as more queries, so that no key is copied for each.
    queries = query.unflatten(2, (key.shape[2], -1)).transpose(1, 2).flatten(2, 3)
    output = functional.scaled_dot_product_attention(
        queries, key.transpose(1, 2), value.transpose(1, 2), mask, scale=layer.scale
    )
    by_head: Tensor = output[..., :width].unflatten(2, (tokens, -1))
    return by_head.transpose(1, 2).flatten(2, 3)


class ForwardStep:
    """One forward pass over a prefix tree's new nodes. Pass `**step.inputs` to the model."""

    def __init__(self, prefix_tree: PrefixTree, device: torch.device, store: KeyValueCache | None = None) -> None:
        tokens, positions, self._blocks = prefix_tree.take_pending(
            *((128, 400) if device.type == "cpu" else (1024, 16_384))
        )
        self.size, self.nodes = len(tokens), slice(len(prefix_tree) - len(tokens), len(prefix_tree))
        self._store, self._tokens, self._positions, self._device = store, tokens, positions, device
        self.windows: list[tuple[int, int | None]] = []
        """Each layer that attended, with the window that it asked for."""
        self._masks: dict[object, list[tuple[Tensor, Tensor]]] = {}

    @property
    def inputs(self) -> dict[str, Any]:
        return build_model_inputs(self, self._tokens, self._positions, self._device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows.append((layer.number, layer.window))
        if self._store is not None:
            key = self._store.write_states((layer.number, "key"), self.nodes, key)
            value = self._store.write_states((layer.number, "value"), self.nodes, value)
        outputs = []
        blocks = query.split([len(block.distance) for block in self._blocks])
        for queries, (nodes, mask) in zip(blocks, self._get_block_masks(layer, query, key), strict=True):
            keys, values = key.index_select(0, nodes), value.index_select(0, nodes)
            outputs.append(attend_blocks(layer, queries[None], keys[None], values[None], mask)[0])
        return torch.cat(outputs)

    def _get_block_masks(self, layer: Layer, query: Tensor, key: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return for each block the nodes that it attends to, and its mask."""
        kind = get_mask_key(layer, query, key)
        if kind not in self._masks:
            self._masks[kind] = masks = []
            for block in self._blocks:
                used = ((block.distance >= 0) & (block.distance < (layer.window or np.inf))).any(0)
                nodes = torch.from_numpy(block.keys[used]).to(query.device)
                masks.append((nodes, build_mask(block.distance[None, :, used], layer, query, key)))
        return self._masks[kind]


def get_mask_key(layer: Layer, query: Tensor, key: Tensor) -> object:
    """Layers of one kind share their masks."""
    return layer.window, layer.sinks is None, query.shape[-2] // key.shape[-2]


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, prefix_tree_step: Attending, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module.layer_idx, scale, options.get("sliding_window") or None, options.get("s_aux"))
    by_token = (states[0].transpose(0, 1) for states in (query, key, value))
    with disable_cudnn():
        return prefix_tree_step.attend(layer, *by_token)[None], None


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """On an H100 PyTorch prefers cuDNN, which builds and keeps a plan for each new shape (pytorch#190388)."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


AttentionInterface.register(NAME, _compute_attention)


@contextmanager
def use_prefix_tree_attention(model: Any) -> Iterator[None]:
    """The model with this attention for a while."""
    before = model.config._attn_implementation
    model.set_attn_implementation(NAME)
    try:
        yield
    finally:
        model.set_attn_implementation(before)
