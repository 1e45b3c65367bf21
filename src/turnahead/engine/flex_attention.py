"""FlexAttention over a prefix tree that is padded to a fixed size, so that compiled layers keep their graph."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface

from turnahead.engine.prefix_tree import PrefixTree

NAME = "turnahead_flex"


class PaddedStep:
    """One forward pass over `sequences`. Pass `**step.inputs` to the model.

    Sequences are inserted in sorted order, which numbers the nodes depth first. A key is then an ancestor of exactly
    the queries from itself to the end of its subtree, so the mask is a range test.
    """

    def __init__(
        self,
        prefix_tree: PrefixTree,
        sequences: Iterable[list[int]],
        get_padded_size: Callable[[int], int],
        windows: Sequence[int | None],
        device: torch.device,
    ) -> None:
        """`prefix_tree` must be empty. `windows` has the sliding window of each layer."""
        paths = [(prefix_tree.extend_path([], tokens), tokens, len(prefix_tree)) for tokens in sorted(sequences)]
        size = get_padded_size(len(prefix_tree))
        # A padding node attends only to itself. Real tokens are repeated there, so that no single expert gets them all.
        token_ids, positions, subtree_ends = np.zeros(size, np.int64), np.zeros(size, np.int64), np.arange(1, size + 1)
        for path, tokens, node_count in paths:
            token_ids[path], positions[path], subtree_ends[path] = tokens, np.arange(len(path)), node_count
        token_ids = np.resize(token_ids[: len(prefix_tree)], size)
        ids, position_ids, ends = (torch.from_numpy(each).to(device) for each in (token_ids, positions, subtree_ends))
        masks = {window or 0: _build_block_mask(position_ids, ends, window or size) for window in set(windows)}
        self.inputs: dict[str, Any] = {
            "input_ids": ids[None],
            "position_ids": position_ids[None],
            "use_cache": False,
            "block_masks": dict(sorted(masks.items())),
        }


def _build_block_mask(positions: Tensor, subtree_ends: Tensor, window: int) -> BlockMask:
    window_tensor = torch.tensor(window, device=positions.device)  # A Python number would be part of the graph.

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_ends[key]) & (positions[query] - positions[key] < window_tensor)

    size, device = len(positions), positions.device
    return _get_mask_builder(device.type)(is_visible, None, None, size, size, device=device)


@cache
def _get_mask_builder(device_type: str) -> Callable[..., BlockMask]:
    """The uncompiled function allocates the whole dense mask."""
    return torch.compile(create_block_mask, dynamic=False) if device_type == "cuda" else create_block_mask


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, block_masks: Any, **options: Any
) -> tuple[Tensor, None]:
    output, auxiliary = flex_attention(
        query,
        key,
        value,
        block_mask=block_masks[options.get("sliding_window") or 0],
        scale=options.get("scaling"),
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    if (sinks := options.get("s_aux")) is not None and auxiliary.lse is not None:
        # A sink adds to the softmax's denominator, and has no value.
        output = (output * torch.sigmoid(auxiliary.lse - sinks[:, None].float())[..., None]).to(query.dtype)
    return output.transpose(1, 2), None


AttentionInterface.register(NAME, _compute_attention)
