"""On a CPU, lay a model's linear layers out once as oneDNN computes them. It would otherwise do so for each token."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

_MAX_BYTES = 4 * 2**30
"""The weights are then held twice, since adapters need the plain ones."""
_TYPICAL_ROWS = 32


def pack_linear_layers(model: Any) -> None:
    """For sampling only: such a layer has no gradient."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    has_bfloat16 = model.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    if (model.dtype == torch.float32 or has_bfloat16) and sum(layer.weight.nbytes for layer in layers) <= _MAX_BYTES:
        for layer in layers:
            layer.forward = _PackedForward(layer)  # type: ignore[assignment]


class _PackedForward:
    def __init__(self, layer: torch.nn.Linear) -> None:
        self._layer_id, self._bias = id(layer), layer.bias
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)

    def __call__(self, states: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(states, self._weight, self._bias, "none", [], "")
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        """PEFT copies a layer of `modules_to_save` and loads other weights into it, so the copy computes plainly."""
        return MethodType(torch.nn.Linear.forward, memo[self._layer_id])
