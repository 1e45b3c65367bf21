"""Place models on GPUs: the tensor-parallel groups, which models are colocated, and each server's memory.

All groups have the same size, the smallest that holds the largest model, so that any group can load any model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Self

from turnahead.config.models import Model
from turnahead.errors import BadInput
from turnahead.models.vllm.architecture import Architecture
from turnahead.models.vllm.rates import get_model_rates, get_typical_tokens
from turnahead.system.gpus import Gpu

USABLE_SHARE = 0.95
OVERHEAD_GIB = 4.0
"""What a server needs on each GPU beside weights and KV cache: the CUDA context, CUDA graphs and activations."""
ENCODER_GIB = 2.5
"""For the similarity model, with its CUDA context."""
TYPICAL_BATCH = 100
_GROUP_SIZES = (1, 2, 4, 8)
_COLOCATED_CACHE_SHARE = 0.2
"""A colocated model's least KV cache, as a share of its weights. Every decoding step reads them, so a large model
with a small batch is slow."""
_COLOCATION_SLOWDOWN = 1.25
"""Colocated models have smaller caches, and take this much longer in the simulation of docs/speed.md."""
_IDLE_GIB = 1.5
"""A GPU with less than this in use has no other process."""


@dataclass(frozen=True)
class Demand:
    """What one model needs from the GPUs."""

    name: str
    architecture: Architecture
    context_gib: float = 0
    """The KV cache of one whole context. vLLM does not start with less."""
    min_capability: tuple[int, int] = (0, 0)
    seconds: float = 1.0
    """GPU time for one call in each of its roles."""
    cache_load: float = 1.0
    """The KV cache of those calls, times the decoding steps for which they hold it."""

    @classmethod
    def from_model(cls, model: Model, architecture: Architecture, roles: Sequence[str]) -> Self:
        rates, calls = (
            get_model_rates(model.name, architecture.weights_gib),
            [get_typical_tokens(role) for role in roles],
        )
        cache_kib = architecture.cache_kib or rates.cache_kib
        is_mxfp4 = architecture.quantization == "mxfp4" or model.reasoning == "harmony"
        return cls(
            model.name,
            architecture,
            context_gib=architecture.clamp_context(model.context) * cache_kib / 2**20,
            min_capability=(8, 0) if is_mxfp4 else (0, 0),
            seconds=sum(rates.estimate_seconds(call, TYPICAL_BATCH) for call in calls),
            cache_load=sum(cache_kib * (call.prompt + call.reply / 2) * call.reply for call in calls),
        )

    def count_ranks(self, group_size: int) -> int:
        """Return the tensor-parallel size in a group of `group_size` GPUs."""
        return max(size for size in _GROUP_SIZES if size <= group_size and self.architecture.supports_ranks(size))

    def get_weights_gib(self, group_size: int) -> float:
        """Return the size on each GPU of a group."""
        return self.architecture.weights_gib / self.count_ranks(group_size)

    def get_min_gib(self, group_size: int, is_colocated: bool = False) -> float:
        """Return the minimum on each GPU of a group."""
        rank_count, weights_gib = self.count_ranks(group_size), self.get_weights_gib(group_size)
        cache_gib = self.context_gib / min(rank_count, self.architecture.kv_head_count or rank_count)
        if is_colocated:
            cache_gib = max(cache_gib, _COLOCATED_CACHE_SHARE * weights_gib)
        return weights_gib + cache_gib + OVERHEAD_GIB


@dataclass(frozen=True)
class Allocation:
    """One server's part of a group."""

    gpus: Sequence[Gpu]
    weights_share: float
    """The share of its memory that the weights take."""
    gpu_share: float | None
    """The share of each GPU's memory that it may take. None if it is alone there, and vLLM measures what is free."""


@dataclass(frozen=True)
class Layout:
    demands: Mapping[str, Demand]
    """By the model's key."""
    groups: Sequence[Sequence[Gpu]]
    colocations: list[list[str]]
    """The models of a colocation are loaded on a group together."""
    planned: list[int]
    """By group, the colocation that it starts with. One without a group is time-shared with the others."""
    encoder_gpu: Gpu | None = None
    excluded: list[str] = field(default_factory=list)
    """For each GPU that is in no group, a clause with its label and the reason."""

    @property
    def is_time_shared(self) -> bool:
        return len(self.colocations) > len(self.planned)

    def get_colocation(self, model: str) -> int:
        return next(index for index, models in enumerate(self.colocations) if model in models)

    def estimate_seconds(self, colocation: int) -> float:
        """Return the time for one call in each of the colocation's roles, on its groups."""
        models = self.colocations[colocation]
        seconds = sum(self.demands[model].seconds for model in models) / max(1, self.planned.count(colocation))
        return _COLOCATION_SLOWDOWN * seconds if len(models) > 1 else seconds

    def get_min_gib(self, models: Sequence[str]) -> float:
        """Return the minimum for `models` together, on each GPU of a group."""
        return sum(self.demands[model].get_min_gib(len(self.groups[0]), len(models) > 1) for model in models)

    def allocate(self, model: str, group_index: int) -> Allocation:
        """Spare memory is divided mostly by the need for KV cache, which limits the batch."""
        group, demand = self.groups[group_index], self.demands[model]
        models, has_encoder = self.colocations[self.get_colocation(model)], self.encoder_gpu in group
        spare_gib = min(map(_get_available_gib, group)) - has_encoder * ENCODER_GIB - self.get_min_gib(models)
        load_share = demand.cache_load / sum(self.demands[each].cache_load for each in models)
        gib = demand.get_min_gib(len(group), len(models) > 1) + spare_gib * (0.8 * load_share + 0.2 / len(models))
        is_idle = all(gpu.gib - gpu.free_gib < _IDLE_GIB and not gpu.is_mig_instance for gpu in group)
        is_alone = len(models) == 1 and is_idle and not has_encoder
        return Allocation(
            group[: demand.count_ranks(len(group))],
            demand.get_weights_gib(len(group)) / gib,
            None if is_alone else round(gib / group[0].gib, 3),
        )

    def describe(self) -> str:
        def name_models(colocation: int) -> str:
            return " and ".join(self.demands[model].name for model in self.colocations[colocation])

        def name_groups(colocation: int) -> str:
            groups = [group for group, first in zip(self.groups, self.planned, strict=True) if first == colocation]
            return ", ".join("+".join(str(gpu.index) for gpu in group) for group in groups)

        parts = [
            f"{name_models(index)} on GPU {name_groups(index)}"
            if index in self.planned
            else f"{name_models(index)} time-shared"
            for index in range(len(self.colocations))
        ]
        if len(self.groups[0]) > 1:
            parts.append(f"tensor parallelism over {len(self.groups[0])} GPUs")
        return "; ".join([*parts, *(f"left out: {clause}" for clause in self.excluded)])


def place_models(demands: Mapping[str, Demand], gpus: Sequence[Gpu], with_encoder: bool = False) -> Layout:
    """Each model gets groups of its own, unless there are too few, or colocation balances the load much better."""
    groups, excluded = _form_groups(list(demands.values()), gpus)
    empty = Layout(demands, groups, [], [], excluded=excluded)
    layouts = [_assign_groups(empty, _pack_models(empty))]
    if len(groups) >= len(demands):
        layouts.append(_assign_groups(empty, [[model] for model in demands]))
    layout = min(layouts, key=lambda layout: max(map(layout.estimate_seconds, range(len(layout.colocations)))))
    largest_gib = max(map(layout.get_min_gib, layout.colocations))
    if with_encoder and largest_gib + 2 * ENCODER_GIB <= min(map(_get_available_gib, groups[0])):
        return replace(layout, encoder_gpu=groups[0][0])
    return layout


def _get_available_gib(gpu: Gpu) -> float:
    return min(USABLE_SHARE * gpu.gib, gpu.free_gib)


def _form_groups(demands: Sequence[Demand], gpus: Sequence[Gpu]) -> tuple[list[tuple[Gpu, ...]], list[str]]:
    """Return the groups, each of one type of GPU, and why every other GPU is in none."""
    for size in _GROUP_SIZES:
        reasons = {gpu: _get_misfit_reason(demands, gpu, size) for gpu in gpus}
        by_type: dict[str, list[Gpu]] = {}
        for gpu in (gpu for gpu in gpus if not reasons[gpu]):
            by_type.setdefault(gpu.name, []).append(gpu)
        batches = (batch for same_type in by_type.values() for batch in batched(same_type, size, strict=False))
        if groups := [batch for batch in batches if len(batch) == size]:
            unused = [gpu for gpu in gpus if not any(gpu in group for group in groups)]
            return groups, [f"{gpu.label} {reasons[gpu] or f'fills no group of {size} of its type'}" for gpu in unused]
    best = max(gpus, key=_get_available_gib)
    peer_count = sum(gpu.name == best.name for gpu in gpus)
    size = max(size for size in _GROUP_SIZES if size <= peer_count)
    worst = sorted((gpu for gpu in gpus if gpu.name == best.name), key=_get_available_gib)[-size]
    raise BadInput(
        f"the models cannot be served: {worst.label} {_get_misfit_reason(demands, worst, size)}. "
        "Stop other programs on the GPUs, add GPUs, or take a smaller profile or model"
    )


def _get_misfit_reason(demands: Sequence[Demand], gpu: Gpu, group_size: int) -> str | None:
    newest = max(demands, key=lambda demand: demand.min_capability)
    if gpu.capability < newest.min_capability:
        return "has compute capability {}.{}, and {} needs {}.{}".format(
            *gpu.capability, newest.name, *newest.min_capability
        )
    largest = max(demands, key=lambda demand: demand.get_min_gib(group_size))
    if (min_gib := largest.get_min_gib(group_size)) > _get_available_gib(gpu):
        each = f" on each of {group_size} GPUs" if group_size > 1 else ""
        return (
            f"offers {_get_available_gib(gpu):.0f} of {gpu.gib:.0f} GiB, and {largest.name} needs {min_gib:.0f}{each}"
        )
    return None


def _pack_models(layout: Layout) -> list[list[str]]:
    """First fit, into the memory of the smallest GPU."""
    available_gib = min(_get_available_gib(gpu) for group in layout.groups for gpu in group)
    colocations: list[list[str]] = []
    for model in layout.demands:
        fitting = (models for models in colocations if layout.get_min_gib([*models, model]) <= available_gib)
        if (models := next(fitting, None)) is None:
            colocations.append([model])
        else:
            models.append(model)
    return colocations


def _assign_groups(empty: Layout, colocations: list[list[str]]) -> Layout:
    """Each additional group goes to the colocation that is slowest so far."""
    layout = replace(empty, colocations=colocations, planned=list(range(len(colocations)))[: len(empty.groups)])
    while len(layout.planned) < len(layout.groups):
        layout.planned.append(max(range(len(colocations)), key=layout.estimate_seconds))
    return layout
