"""Compute logits from cached hidden states with the model's own code, so that any scale or cap applies."""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


class OutputHead:
    """It runs the model's forward pass with a backbone that returns the given states."""

    def __init__(self, model: Any) -> None:
        """`model` must still have the library's own attention."""
        self._model = model
        with torch.no_grad():  # Its type and its other fields are those that the forward pass expects.
            self._output = model.base_model(torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=False)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """`hidden_states` has the dimensions token and width."""
        self._output.last_hidden_state = hidden_states[None]
        ids = torch.zeros((1, len(hidden_states)), dtype=torch.long, device=hidden_states.device)
        with patch.object(self._model.base_model, "forward", lambda *_, **__: self._output):
            logits: Tensor = self._model(ids, use_cache=False).logits[0]
        return logits
