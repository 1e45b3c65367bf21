"""Compare the compiled path with the uncompiled one on this GPU. It is used only if it agrees and is faster."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from turnahead.engine import attention
from turnahead.engine.packed_experts import has_packed_experts
from turnahead.system.state import free_model_memory
from turnahead.training.compiled import CompiledPath
from turnahead.training.data import Index, count_tokens
from turnahead.training.trainer import PrefixTreeDPOTrainer, disable_dropout

_STORED_LAYER_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
_MAX_MEMORY_SHARE = 0.9
"""The rest is for the optimizer's state and for fragmentation."""
_TOLERANCES = {torch.bfloat16: (0.01, 0.25), torch.float32: (1e-4, 1e-2)}
"""Limits on the relative error of (log-probabilities, gradient). Rounding in bfloat16 changes an MoE's routing."""


@dataclass(frozen=True)
class _Measurement:
    log_probabilities: Tensor
    gradient: Tensor
    seconds: float


def select_path(trainer: PrefixTreeDPOTrainer, create_path: Callable[[Any], CompiledPath] = CompiledPath) -> None:
    """Leave `trainer` on the better path, with the reason in `trainer.compilation_note`. All ranks take the same."""
    with _perturb_adapter(trainer.model):
        try:
            is_better, note = _compare_paths(trainer, create_path)
        except Exception as error:  # The compiler has many error types, and the uncompiled path is always correct.
            is_better, note = False, f"compilation failed ({type(error).__name__})"
    trainer.reference = {}
    if not all(gather_object([is_better])):
        trainer.set_compiled_path(None)
        note = f"not compiled, since {'another GPU rejected that' if is_better else note}"
    trainer.compilation_note = note
    free_model_memory()


def _compare_paths(trainer: PrefixTreeDPOTrainer, create_path: Callable[[Any], CompiledPath]) -> tuple[bool, str]:
    """The comparison is on the largest pack, so it also finds how many layers can keep their activations."""
    network, groups = trainer.model.get_base_model(), trainer.groups
    trainer.set_compiled_path(path := create_path(network))
    packs = (pack for batch in trainer.batches for pack in path.create_packs(groups, batch))
    pairs = max(packs, key=lambda pack: count_tokens(groups, pack))
    trainer.set_compiled_path(None)
    trainer.compute_reference(with_adapter=True, pairs=pairs)
    baseline = _measure_pass(trainer, pairs)
    trainer.set_compiled_path(path := create_path(network))
    for share in _STORED_LAYER_SHARES[-1 if has_packed_experts(network) else 0 :]:
        stored_count = int(share * path.layer_count)
        path.activation_budget = stored_count * path.get_padded_size(count_tokens(groups, pairs))
        if compiled := _measure_within_memory(trainer, pairs):
            break
    else:
        return False, "it needs more memory"
    errors = [
        float((actual - expected).norm() / expected.norm())
        for actual, expected in (
            (compiled.log_probabilities, baseline.log_probabilities),
            (compiled.gradient, baseline.gradient),
        )
    ]
    distances = f"by {errors[0]:.1g} in the log-probabilities and by {errors[1]:.1g} in the gradient"
    if not all(error <= limit for error, limit in zip(errors, _TOLERANCES[network.dtype], strict=True)):
        return False, f"that differs {distances}"
    speed = f"{baseline.seconds / compiled.seconds:.1f} times as fast"
    if compiled.seconds >= baseline.seconds:
        return False, f"that is only {speed}"
    return True, f"compiled, with {path.layer_count - stored_count} layers recomputed: {speed}, differing {distances}"


def _measure_within_memory(trainer: PrefixTreeDPOTrainer, pairs: list[Index]) -> _Measurement | None:
    free_model_memory()
    if trainer.args.device.type != "cuda":
        return _measure_pass(trainer, pairs)
    available_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    try:
        measurement = _measure_pass(trainer, pairs)
    except torch.OutOfMemoryError:
        return None
    return measurement if torch.cuda.max_memory_allocated() <= _MAX_MEMORY_SHARE * available_bytes else None


@attention.disable_cudnn()
def _measure_pass(trainer: PrefixTreeDPOTrainer, pairs: list[Index]) -> _Measurement:
    """The second of two passes is timed, since the first compiles."""
    model = trainer.model.train()
    disable_dropout(model.get_base_model())
    for _ in range(2):
        model.zero_grad()
        values: dict[Index, Tensor] = {}
        started_at = time.perf_counter()
        for pack in trainer.create_packs(pairs):
            pack_values = trainer.compute_pair_values(model, pack)
            pack_values[0].sum().backward()
            values |= dict(zip(pack, pack_values[1:3].detach().T.cpu(), strict=True))
        gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]).cpu()
        seconds = time.perf_counter() - started_at
    return _Measurement(torch.stack([values[pair] for pair in pairs]), gradient, seconds)


@contextmanager
def _perturb_adapter(model: Any) -> Iterator[None]:
    """A fresh adapter's B matrices are zero, which would hide every gradient of its A matrices."""
    generator = torch.Generator().manual_seed(0)
    originals = {weight: weight.detach().clone() for name, weight in model.named_parameters() if "lora_B" in name}
    for weight in originals:
        weight.data.add_(0.01 * torch.randn(weight.shape, generator=generator).to(weight))
    try:
        yield
    finally:
        model.zero_grad()
        for weight, original in originals.items():
            weight.data.copy_(original)
