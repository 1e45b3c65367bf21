"""Sample many replies at once. Calls join and leave on the way, and share every common prefix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from turnahead.engine.adapters import AdapterSwitch
from turnahead.engine.attention import NAME, ForwardStep, KeyValueCache
from turnahead.engine.decoding import Decoding
from turnahead.engine.drawing import SequenceState, add_tokens, predict_repetition
from turnahead.engine.equivalence import select_output_head
from turnahead.engine.packing import pack_linear_layers
from turnahead.engine.prefix_tree import PrefixTree

_MAX_NODES = 300_000
_RETAINED_SHARE = 0.75
"""Of the cache's capacity, at most, after an eviction."""
_STEPS = 12
"""The most steps after which waiting calls get to join."""


class Sampler:
    def __init__(self, model: Any, context: int, cache_gib: float) -> None:
        """`model` must be one that passes `check_prefix_sharing`."""
        head = select_output_head(model)
        assert head is not None
        self._head = head
        model.set_attn_implementation(NAME)
        pack_linear_layers(model)
        self._model = model
        self.adapters = AdapterSwitch(model)
        self._store = KeyValueCache(
            max(2 * context, min(_MAX_NODES, int(cache_gib * 2**30 / _measure_node_bytes(model))))
        )
        self._prefix_tree = PrefixTree()
        self._last_used = np.zeros(self._store.capacity, dtype=np.int64)
        """By node, a counter that is never below that of the node's children."""
        self.token_budget = self._store.capacity // 2
        """The rows in flight must total no more tokens than this, so that they fit the cache with their guesses."""

    @torch.inference_mode()
    def compute_uncached_logits(self, row: SequenceState) -> Tensor:
        """Return the next token's logits, with nothing from the prefix cache."""
        self._evict_nodes(0, [])
        return self._compute_logits([row])[0]

    @torch.inference_mode()
    def advance_rows(self, rows: Sequence[SequenceState]) -> None:
        """Add some tokens to each row."""
        guesses = {row: guess for row in rows if (guess := predict_repetition(row))}
        for row in rows:
            row.path = row.path or self._prefix_tree.match_path(row.ids, self.adapters.number)
        max_size = self._store.capacity - sum(map(_get_max_new_nodes, rows)) - sum(map(len, guesses.values()))
        if len(self._prefix_tree) > max_size:
            self._evict_nodes(min(max_size, int(_RETAINED_SHARE * self._store.capacity)), rows)
        for row, guess in guesses.items():
            # One pass computes them all. The row then finds them in the cache, for as long as its own draws agree.
            self._prefix_tree.extend_path(list(row.path), [*row.ids, *guess], self.adapters.number)
        while new_or_cached := [row for row in rows if not row.done and not self._is_decoding(row)]:
            add_tokens(new_or_cached, self._compute_logits(new_or_cached))
        if going := [row for row in rows if not row.done]:
            self._decode_rows(going)
        self._mark_used(rows)

    def _mark_used(self, rows: Sequence[SequenceState]) -> None:
        self._last_used[[node for row in rows for node in row.path]] = self._last_used.max() + 1

    def _evict_nodes(self, retained_count: int, rows: Sequence[SequenceState]) -> None:
        """Keep the most recently used nodes. Those of `rows` total at most half the capacity, so they all stay."""
        self._mark_used(rows)
        # The sort is stable, so a parent comes before its children.
        by_recency = np.argsort(-self._last_used[: len(self._prefix_tree)], kind="stable")
        nodes = np.sort(by_recency[:retained_count])
        numbers = self._prefix_tree.retain_nodes(nodes.tolist())
        self._store.retain_nodes(torch.from_numpy(nodes).to(self._model.device))
        self._last_used = np.pad(self._last_used[nodes], (0, self._store.capacity - len(nodes)))
        for row in rows:
            row.path = [numbers[node] for node in row.path]

    def _is_decoding(self, row: SequenceState) -> bool:
        """Return whether all but the row's last token are computed, and that one has not been met before."""
        return 0 < len(row.path) == len(row.ids) - 1 and not self._prefix_tree.has_child(row.path[-1], row.ids[-1])

    def _compute_logits(self, rows: Sequence[SequenceState]) -> Tensor:
        """Return the next token's logits for each row."""
        for row in rows:
            self._prefix_tree.extend_path(row.path, row.ids, self.adapters.number)
        step = ForwardStep(self._prefix_tree, self._model.device, self._store)
        if step.size:
            self._store.write_states("output", step.nodes, self._model.base_model(**step.inputs).last_hidden_state[0])
        outputs = self._store.tensors["output"][[row.path[-1] for row in rows]]
        return self._head(outputs)

    def _decode_rows(self, rows: Sequence[SequenceState]) -> None:
        decoding = Decoding([row.path for row in rows], _STEPS, self._store, self._model.device)
        for _ in range(_STEPS):
            going = {number: row for number, row in enumerate(rows) if not row.done}
            if 2 * len(going) <= len(rows):
                return  # Their callers are waiting, and may have further calls.
            for row in going.values():
                row.path.append(self._prefix_tree.add_computed(row.path[-1], row.ids[-1]))
            tokens, nodes = [row.ids[-1] for row in going.values()], [row.path[-1] for row in going.values()]
            outputs = self._model.base_model(**decoding.build_inputs(list(going), tokens, nodes)).last_hidden_state[0]
            self._store.write_states("output", torch.tensor(nodes, device=outputs.device), outputs)
            add_tokens(list(going.values()), self._head(outputs))


@torch.inference_mode()
def _measure_node_bytes(model: Any) -> int:
    """Return the cache size of one token. No config states it: layers may differ, and some models compress keys."""
    prefix_tree, store = PrefixTree(), KeyValueCache(1)
    prefix_tree.extend_path([], [0])
    output = model.base_model(**ForwardStep(prefix_tree, model.device, store).inputs).last_hidden_state
    return sum(states.nbytes for states in (output, *store.tensors.values()))


def _get_max_new_nodes(row: SequenceState) -> int:
    """Return the maximum for one call of `advance_rows`. Cached tokens need no new node."""
    return min(row.limit - len(row.path), len(row.ids) - len(row.path) + _STEPS)
