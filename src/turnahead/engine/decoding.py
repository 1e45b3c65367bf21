"""Attention for several steps in a row, in each of which every reply gains one token.

The keys that the replies see are copied side by side once, so that a step is a few batched calls of the kernel.
Replies with a long history in common go into one block, which holds that history once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnahead.engine.attention import KeyValueCache, Layer, attend_blocks, build_mask, build_model_inputs, get_mask_key

_READING_A_KEY = 3
"""It takes about as long as scoring this many queries against it."""
_UNSEEN = 2**30
"""In place of a key's position, for a query that does not see it."""


@dataclass
class _DecodingBlock:
    rows: list[int] = field(default_factory=list)
    nodes: set[int] = field(default_factory=set)

    def benefits_from_path(self, path: Sequence[int]) -> bool:
        """Return whether reading the shared keys once saves more than the added masked scores cost."""
        shared = len(self.nodes.intersection(path))
        masked = (len(path) - shared) * len(self.rows) + len(self.nodes) - shared
        return masked < _READING_A_KEY * shared


@dataclass(frozen=True)
class _Batch:
    """Blocks of about one shape, padded to it."""

    cells: slice
    """Its part of the copied keys."""
    rows: NDArray[np.int64]
    """By block and query, the row."""
    positions: NDArray[np.int32]
    """By block, query and key, the key's position in that row."""


def _group_similar_blocks(paths: Sequence[list[int]]) -> list[list[_DecodingBlock]]:
    blocks: list[_DecodingBlock] = []
    for row in sorted(range(len(paths)), key=lambda row: paths[row]):
        if not (blocks and blocks[-1].benefits_from_path(paths[row])):
            blocks.append(_DecodingBlock())
        blocks[-1].rows.append(row)
        blocks[-1].nodes.update(paths[row])
    alike: dict[tuple[int, int], list[_DecodingBlock]] = {}
    for block in blocks:
        alike.setdefault((len(block.rows).bit_length(), len(block.nodes).bit_length()), []).append(block)
    return list(alike.values())


class Decoding:
    def __init__(self, paths: Sequence[list[int]], steps: int, store: KeyValueCache, device: torch.device) -> None:
        """Each row has a path of nodes that are in `store`, and gains at most `steps` more."""
        self._store, self._device = store, device
        self._batches: list[_Batch] = []
        self._next_position = np.array([len(path) for path in paths], dtype=np.int32)
        self._next_cell = np.zeros(len(paths), dtype=np.int64)
        self._output = np.zeros(len(paths), dtype=np.int64)
        """Where each row is among the queries of all batches."""
        nodes = [self._add_batch(blocks, paths, steps) for blocks in _group_similar_blocks(paths)]
        self._copied_nodes = self._convert_array(np.concatenate(nodes))
        self._copies: dict[object, Tensor] = {}

    def build_inputs(self, rows: list[int], tokens: list[int], nodes: list[int]) -> dict[str, Any]:
        """Return the model's keyword arguments for the next step, in which `rows` gain `tokens`."""
        in_this_step = np.zeros(len(self._output), dtype=np.int64)  # A row that has ended takes any query.
        in_this_step[rows] = np.arange(len(rows))
        self._queries = [self._convert_array(in_this_step[batch.rows]) for batch in self._batches]
        self._distances = [self._next_position[batch.rows, None] - batch.positions for batch in self._batches]
        self._masks: dict[object, list[Tensor]] = {}
        self._nodes, self._cells = self._convert_array(np.array(nodes)), self._convert_array(self._next_cell[rows])
        self._outputs = self._convert_array(self._output[rows])
        positions = self._next_position[rows].tolist()
        self._next_position[rows] += 1
        self._next_cell[rows] += 1
        return build_model_inputs(self, tokens, positions, self._device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (
            self._append_states((layer.number, "key"), key),
            self._append_states((layer.number, "value"), value),
        )
        kind = get_mask_key(layer, query, key)
        if kind not in self._masks:
            self._masks[kind] = [build_mask(distance, layer, query, key) for distance in self._distances]
        outputs = []
        for batch, queries, mask in zip(self._batches, self._queries, self._masks[kind], strict=True):
            by_block = [states[batch.cells].unflatten(0, (len(queries), -1)) for states in (keys, values)]
            outputs.append(attend_blocks(layer, query[queries], by_block[0], by_block[1], mask).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)

    def _append_states(self, name: object, new: Tensor) -> Tensor:
        """Return the copied keys or values of a layer, with those of this step."""
        stored = self._store.write_states(name, self._nodes, new)
        if name not in self._copies:
            self._copies[name] = stored.index_select(0, self._copied_nodes)
        return self._copies[name].index_copy_(0, self._cells, new)

    def _add_batch(self, blocks: list[_DecodingBlock], paths: Sequence[list[int]], steps: int) -> NDArray[np.int64]:
        """Return the node to copy into each cell. Padding gets a computed node, since no mask hides a NaN."""
        queries = max(len(block.rows) for block in blocks)
        width = max(len(block.nodes) + steps * len(block.rows) for block in blocks)
        first_cell = self._batches[-1].cells.stop if self._batches else 0
        first_query = sum(batch.rows.size for batch in self._batches)
        nodes = np.full((len(blocks), width), paths[0][0], dtype=np.int64)
        rows = np.zeros((len(blocks), queries), dtype=np.int64)
        positions = np.full((len(blocks), queries, width), _UNSEEN, dtype=np.int32)
        for number, block in enumerate(blocks):
            known = np.array(sorted(block.nodes))
            nodes[number, : len(known)] = known
            for query, row in enumerate(block.rows):
                start = len(known) + query * steps
                cells = np.concatenate([known.searchsorted(paths[row]), np.arange(start, start + steps)])
                positions[number, query, cells] = np.arange(len(cells))
                rows[number, query] = row
                self._next_cell[row] = first_cell + number * width + start
                self._output[row] = first_query + number * queries + query
        self._batches.append(_Batch(slice(first_cell, first_cell + nodes.size), rows, positions))
        return nodes.ravel()

    def _convert_array(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self._device)
