"""Training of a model that is larger than one GPU. FSDP2 shards the frozen decoder layers.

The adapter stays whole on every rank, so checkpoints and adapters are those of unsharded training.
"""

from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GradientCheckpointingLayer

from turnahead.training.data import Index, count_tokens
from turnahead.training.trainer import PrefixTreeDPOTrainer


def shard_layers(model: Any, device: torch.device) -> None:
    """Move `model` from the CPU to `device`, keeping only this rank's shard of each decoder layer."""
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    model.requires_grad_(False)
    for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    model.to(device)


class ShardedDPOTrainer(PrefixTreeDPOTrainer):
    """Every pass gathers each layer from all ranks, so all ranks must run the same number of passes."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.model._is_accelerate_prepared = True  # Or accelerate would add DDP, which rejects sharded weights.
        self._adapter_weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        for weight in self._adapter_weights:
            distributed.broadcast(weight.data, src=0)

    def describe_path(self) -> str:
        return f"{super().describe_path()}; layers sharded over {self.args.world_size} ranks by FSDP2"

    def _finish_backward(self, model: Any, batch: list[Index], pack_count: int) -> None:
        world = self.args.world_size
        max_count = max(len(self.create_packs(self._select_rank_pairs(batch, rank, world))) for rank in range(world))
        shortest = min(batch, key=lambda pair: count_tokens(self.groups, [pair]))
        for _ in range(max_count - pack_count):
            self.accelerator.backward(0 * self.compute_pair_values(model, [shortest])[0].sum())
        for weight in self._adapter_weights:
            weight.grad = self.accelerator.reduce(weight.grad, "mean")
