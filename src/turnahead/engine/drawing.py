"""Replies in the making, and the draw of their next tokens."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import torch
from torch import Tensor

from turnahead.chat import Sampling

_LOOP = 64
"""A reply is in a loop if this many tokens repeat those before them, at a distance of at most as many."""
_GUESS = 256


@dataclass(eq=False)
class SequenceState:
    """One reply. It has its own random stream, so its neighbours cannot change its draws."""

    ids: list[int]
    limit: int
    sampling: Sampling
    rng: random.Random
    stops: Collection[int] = ()
    done: bool = False
    path: list[int] = field(default_factory=list)
    """Its nodes in a prefix tree."""


def predict_repetition(row: SequenceState) -> list[int]:
    """Return the row's next tokens if it keeps repeating itself, as small models do up to any limit."""
    ids = row.ids
    if len(ids) < 2 * _LOOP or not row.path:
        return []
    for period in range(1, _LOOP + 1):
        if ids[-1] == ids[-1 - period] and ids[-_LOOP:] == ids[-_LOOP - period : -period]:
            return list(islice(cycle(ids[-period:]), min(_GUESS, row.limit - len(ids))))
    return []


def add_tokens(rows: Sequence[SequenceState], logits: Tensor) -> None:
    """Draw one token for each row."""
    alike: dict[tuple[float, float], list[int]] = {}
    for index, row in enumerate(rows):
        alike.setdefault((row.sampling.temperature, row.sampling.top_p), []).append(index)
    for (temperature, top_p), indices in alike.items():
        selected_logits = logits if len(indices) == len(rows) else logits[indices]
        tokens = _draw_tokens(selected_logits, temperature, top_p, [rows[index].rng.random() for index in indices])
        for index, token in zip(indices, tokens.tolist(), strict=True):
            row = rows[index]
            row.ids.append(token)
            row.done = token in row.stops or len(row.ids) >= row.limit


def _draw_tokens(logits: Tensor, temperature: float, top_p: float, uniforms: list[float]) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if not temperature:
        return logits.max(-1).indices
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    order = None
    if top_p < 1:
        probabilities, order = probabilities.sort(dim=-1, descending=True, stable=True)
        probabilities[probabilities.cumsum(-1) - probabilities >= top_p] = 0
    cumulative = probabilities.cumsum_(-1)
    targets = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, targets)
    return (drawn if order is None else order.gather(1, drawn))[:, 0]
