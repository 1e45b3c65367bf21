"""gpt-oss's frozen experts in MXFP4, which are dequantized one layer at a time. They take a quarter of the memory."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import FP4_VALUES
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

_BLOCK_SIZE = 32
"""The values that share one scale. Two values fit in a byte."""
_EXPONENT_BIAS = 127
_PROJECTIONS = ("gate_up_proj", "down_proj")


class PackedExperts(GptOssExperts):
    """Each access to a projection dequantizes it. Autograd would keep that copy, so the layer must be recomputed."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for name in _PROJECTIONS:
            expert_count, input_size, output_size = self._parameters.pop(name).shape
            shape = (expert_count, output_size, input_size // _BLOCK_SIZE)
            self.register_buffer(f"{name}_blocks", torch.empty(*shape, _BLOCK_SIZE // 2, dtype=torch.uint8))
            self.register_buffer(f"{name}_scales", torch.empty(shape, dtype=torch.uint8))

    def __getattr__(self, name: str) -> Any:
        if name in _PROJECTIONS and f"{name}_blocks" in self._buffers:
            blocks, scales = self._buffers[f"{name}_blocks"], self._buffers[f"{name}_scales"]
            return dequantize_blocks(blocks, scales, self.down_proj_bias.dtype)
        return super().__getattr__(name)


def has_packed_experts(model: Any) -> bool:
    return any(isinstance(module, PackedExperts) for module in model.modules())


def dequantize_blocks(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weights with the dimensions expert, input and output."""
    values = torch.tensor(FP4_VALUES, dtype=dtype, device=blocks.device)
    by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)  # The low four bits come first.
    weights = torch.nn.functional.embedding(blocks.int(), by_byte).flatten(-2)
    weights *= torch.exp2(scales.float() - _EXPONENT_BIAS).to(dtype)[..., None]
    return weights.flatten(-2).transpose(1, 2)
