"""Check that prefix sharing and TRL's fused head compute a model as transformers does. In doubt, they do not."""

import re
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GradientCheckpointingLayer

from turnahead.engine import attention
from turnahead.engine.output_head import OutputHead
from turnahead.engine.prefix_tree import PrefixTree

_LARGE_LOGIT = 30.0
_MIN_LENGTH, _MAX_LENGTH = 24, 160
"""The lengths between which outputs are compared. A wider window is checked by its size alone."""
_ROPE_BY_LENGTH = ("longrope", "dynamic")
"""These rotate by the longest sequence in a pass, so that a neighbour would change a reply."""
_INTERFACE_ERRORS = (TypeError, ValueError, AttributeError, RuntimeError)
"""What a model raises whose layers do not take or return what the faster path needs."""
_HOST_ERROR = re.compile(r"CUDA|CUBLAS|cuDNN|out of memory|allocate memory|compiler")


@dataclass(frozen=True)
class Equivalence:
    """It is true if the faster path may be used."""

    failure: str | None = None
    """Why it may not."""
    distance: float | None = None
    """Between the two paths' outputs, if they were compared."""

    def __bool__(self) -> bool:
        return self.failure is None


@torch.no_grad()
def check_prefix_sharing(model: Any) -> Equivalence:
    """`model` has the library's own attention, and keeps it."""
    config = model.config.get_text_config()
    if not _is_plain_attention(config):
        return Equivalence("its attention has a cap, rotates by length, or is not of a plain type in every layer")
    windows = list_windows(config)
    length = max([_MIN_LENGTH, *(window + 8 for window in windows if window and window + 8 <= _MAX_LENGTH)])
    ids = _draw_tokens(model, length)
    try:
        if select_output_head(model) is None:
            return Equivalence("its logits do not follow from its last hidden states")
        return _compare_layers(model, ids, windows)
    except _INTERFACE_ERRORS as error:
        return _classify_error(error)


@torch.no_grad()
def check_fused_head(model: Any) -> Equivalence:
    """Check that TRL's head, once added to `model`, equals its own. TRL knows only some scales and caps by name."""
    ids = _draw_tokens(model, _MIN_LENGTH)
    try:
        with _use_large_logits(model, ids):
            fused = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs[0]
            expected = compute_plain_log_probabilities(model, ids, _MIN_LENGTH - 1)
    except _INTERFACE_ERRORS as error:
        return _classify_error(error)
    tolerance = 0.5 if model.dtype == torch.bfloat16 else 0.01
    return _apply_tolerance("TRL's fused head", float((fused.float() - expected).abs().max()), tolerance)


def _classify_error(error: Exception) -> Equivalence:
    """Raise `error` again if it is the host's. A fallback would hide it, and eager attention then exhausts the GPU."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_from_triton = any(module.partition(".")[0] == "triton" for module in modules)
    if is_from_triton or isinstance(error, torch.OutOfMemoryError) or _HOST_ERROR.search(str(error)):
        raise error
    return Equivalence(f"its layers have another interface ({type(error).__name__})")


def _apply_tolerance(subject: str, distance: float, tolerance: float) -> Equivalence:
    failure = f"{subject} differs from transformers by {distance:.2g}, above the tolerance of {tolerance:g}"
    return Equivalence(None if distance <= tolerance else failure, distance)


def compute_plain_log_probabilities(model: Any, ids: Tensor, count: int) -> Tensor:
    """Return the log-probabilities of the last `count` tokens of one sequence, from the model's own logits."""
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=count + 1).logits[0, -count - 1 : -1]
    return -functional.cross_entropy(logits.float(), ids[0, -count:], reduction="none")


def _draw_tokens(model: Any, length: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size // 2  # Its end may be padding, which has no logits.
    return torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)


def _compare_layers(model: Any, batch: Tensor, windows: list[int | None]) -> Equivalence:
    """Each layer gets transformers' own input. Otherwise rounding would add up, and flip an MoE's routing."""
    ids, prefix_tree = batch[0].tolist(), PrefixTree()
    prefix_tree.extend_path([], ids[:3] + ids[:-9:-1])  # A neighbour, which the sequence must not see.
    path = prefix_tree.extend_path([], ids)
    step = attention.ForwardStep(prefix_tree, model.device)
    expected: defaultdict[Any, deque[Tensor]] = defaultdict(deque)
    distances: list[Tensor] = []

    def compare_states(actual: Tensor, reference: Tensor) -> None:
        distances.append((actual[0, path].float() - reference[0].float()).norm() / (reference.float().norm() + 1e-12))

    def record_states(module: Any, states: Tensor) -> None:
        if states.shape[:2] == batch.shape:
            expected[module].append(states.clone())

    def replace_states(module: Any, states: Tensor) -> None:
        if states.shape[:2] == (1, step.size):
            compare_states(states, reference := expected[module].popleft())
            states[0, path] = reference[0]

    modules = [
        module
        for module in model.base_model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.endswith("Attention")
    ]
    with _observe_outputs(modules, record_states):
        plain = model.base_model(batch, use_cache=False).last_hidden_state
    with _observe_outputs(modules, replace_states), attention.use_prefix_tree_attention(model):
        compare_states(model.base_model(**step.inputs).last_hidden_state, plain)
    if step.windows != list(enumerate(windows)):  # A layer that attends twice would overwrite its own KV cache.
        return Equivalence("its layers do not each attend once, with the window that its config states")
    tolerance = 0.2 if model.dtype == torch.bfloat16 else 0.001
    return _apply_tolerance("a layer's output", float(torch.stack(distances).max()), tolerance)


@contextmanager
def _observe_outputs(modules: Sequence[Any], observe: Callable[[Any, Tensor], None]) -> Iterator[None]:
    def observe_output(module: Any, _: Any, output: Any) -> None:
        if isinstance(states := output[0] if isinstance(output, tuple) else output, Tensor):
            observe(module, states)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(observe_output))
        yield


def _is_plain_attention(config: Any) -> bool:
    layer_types = set(getattr(config, "layer_types", None) or ())
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # Some have one for each layer type.
    return (
        layer_types <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attn_logit_softcapping", None)
        and not any(each.get("rope_type") in _ROPE_BY_LENGTH for each in ropes)
    )


def list_windows(config: Any) -> list[int | None]:
    """Return each layer's window. Some models apply it only in a mask, which prefix tree attention never gets."""
    window = getattr(config, "sliding_window", None) or None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


@torch.no_grad()
def select_output_head(model: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a function from last hidden states to the model's logits, or None if neither candidate gives them."""
    ids = _draw_tokens(model, 4)
    with _use_large_logits(model, ids) as hidden_states:
        expected = model(ids, use_cache=False).logits[0]

    def project_states(states: Tensor) -> Tensor:
        logits: Tensor = model.get_output_embeddings()(states)  # An adapter may replace that layer.
        return logits

    for head in (project_states, OutputHead(model)):
        logits = head(hidden_states[0])
        if logits.shape == expected.shape and torch.allclose(logits.float(), expected.float(), atol=0.3):
            return head
    return None


@contextmanager
def _use_large_logits(model: Any, ids: Tensor) -> Iterator[Tensor]:
    """A cap shows only on large logits. Fix the last hidden states at values that give such, and yield them."""
    head = model.get_output_embeddings()
    hidden = model.base_model(ids, use_cache=False).last_hidden_state
    large = hidden * (_LARGE_LOGIT / head(hidden).abs().max())

    def return_large(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = large  # The same in every pass, though a GPU's sums have no fixed order.

    with model.base_model.register_forward_hook(return_large):
        yield large
