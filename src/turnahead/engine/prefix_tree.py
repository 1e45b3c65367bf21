"""Token sequences as a prefix tree, so that a shared prefix is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class AttentionBlock:
    """Consecutive new nodes, and the nodes that any of them attends to."""

    keys: NDArray[np.int64]
    distance: NDArray[np.int32]
    """By query and key: how many positions back the key is, or a negative number if it is not an ancestor."""


class PrefixTree:
    """Nodes are numbered as they are added. `take_pending` hands out those that have not been computed yet."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._tokens: list[int] = []
        self._fresh: list[tuple[NDArray[np.int64], int]] = []

    def __len__(self) -> int:
        return len(self._children)

    def extend_path(self, path: list[int], tokens: Sequence[int], root: int = 0) -> list[int]:
        """Lengthen `path`, in place, to hold a node for each of `tokens`. Different roots share nothing."""
        before = len(self)
        node = path[-1] if path else -1 - root
        for token in tokens[len(path) :]:
            size = len(self._children)
            node = self._children.setdefault((node, token), size)
            if node == size:
                self._tokens.append(token)
            path.append(node)
        if len(self) > before:
            self._fresh.append((np.array(path), len(self) - before))
        return path

    def match_path(self, tokens: Sequence[int], root: int = 0) -> list[int]:
        """Return the nodes of the longest prefix of `tokens` that is in the tree."""
        path, node = [], -1 - root
        for token in tokens:
            if (node := self._children.get((node, token), -1)) < 0:
                break
            path.append(node)
        return path

    def retain_nodes(self, nodes: Sequence[int]) -> dict[int, int]:
        """Remove all other nodes, and return each remaining node's new number. No node may be pending.

        `nodes` is in ascending order, and includes the parent of each of its nodes.
        """
        numbers = {node: number for number, node in enumerate(nodes)}
        self._children = {
            (parent if parent < 0 else numbers[parent], token): numbers[node]
            for (parent, token), node in self._children.items()
            if node in numbers
        }
        return numbers

    def has_child(self, node: int, token: int) -> bool:
        """Return whether the token has already followed this node."""
        return (node, token) in self._children

    def add_computed(self, node: int, token: int) -> int:
        """Return the node of a token that follows `node`, and that the caller computes itself."""
        return self._children.setdefault((node, token), len(self._children))

    def take_pending(self, queries: int, keys: int) -> tuple[list[int], list[int], list[AttentionBlock]]:
        """Return the tokens, positions and attention blocks of the nodes added since the last call.

        A block has at most `queries` nodes, and takes no further sequence once its sequences total `keys` tokens:
        each query is scored against all of them, and most of that would be masked.
        """
        tokens, fresh = self._tokens, self._fresh
        self._tokens, self._fresh = [], []
        positions = [position for path, new in fresh for position in range(len(path) - new, len(path))]
        return tokens, positions, [_build_block(group) for group in _group_paths(fresh, queries, keys)]


def _group_paths(
    fresh: list[tuple[NDArray[np.int64], int]], size: int, keys: int
) -> Iterator[list[tuple[NDArray[np.int64], int]]]:
    group: list[tuple[NDArray[np.int64], int]] = []
    capacity = size
    for path, left in fresh:
        while left:
            taken = min(left, capacity)
            left, capacity = left - taken, capacity - taken
            group.append((path[: len(path) - left], taken))
            if not capacity or sum(len(each) for each, _ in group) >= keys:
                yield group
                group, capacity = [], size
    if group:
        yield group


def _build_block(group: list[tuple[NDArray[np.int64], int]]) -> AttentionBlock:
    keys, columns = np.unique(np.concatenate([path for path, _ in group]), return_inverse=True)
    distance = np.full((sum(new for _, new in group), len(keys)), -1, dtype=np.int32)
    row = start = 0
    for path, new in group:
        positions = np.arange(len(path), dtype=np.int32)
        distance[row : row + new, columns[start : start + len(path)]] = positions[-new:, None] - positions
        row, start = row + new, start + len(path)
    return AttentionBlock(keys, distance)
