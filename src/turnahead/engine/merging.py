"""Fold an adapter into its base model, so that the two can be sampled, served and trained as one."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from turnahead.engine.adapters import attach_adapter, was_trained_with_image_part
from turnahead.engine.loading import configure_torch, load_weights
from turnahead.errors import BadInput
from turnahead.formats import CHAT_TEMPLATE_FILE

_TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*")


@dataclass(frozen=True)
class MergeDistances:
    """The largest differences in a next token's log-probability from that of the base with its adapter."""

    of_the_merged: float
    of_the_base: float


def merge_adapter(base: Path, adapter: Path, output_directory: Path) -> None:
    """The changed weights are kept in float32. In bfloat16, rounding would take much of a small adapter away."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    configure_torch()
    with _isolate_base_model(base) as directory:
        tuned = attach_adapter(load_weights(directory, was_trained_with_image_part(adapter), dtype="auto"), adapter)
        try:
            was_tied = _untie_embeddings(tuned)
            for layer in tuned.modules():
                if isinstance(layer, BaseTunerLayer):
                    layer.float()
            merged = tuned.merge_and_unload()
            is_untied = was_tied and not _retie_equal_embeddings(merged)
            merged.save_pretrained(output_directory)
        except (RuntimeError, ValueError, AttributeError) as error:
            raise BadInput(
                f"the adapter in {adapter} cannot be merged into its base model: {str(error)[:300]}"
            ) from None
    _keep_config(base, output_directory, is_untied)
    # Copied, not saved anew: other tools read the files as the model's makers wrote them.
    tokenizer = adapter if (adapter / "tokenizer_config.json").exists() else base
    kept = [file for pattern in _TOKENIZER_FILES for file in tokenizer.glob(pattern) if file.is_file()]
    for file in (*kept, *base.glob("generation_config.json"), *base.glob("*processor_config.json")):
        shutil.copyfile(file, output_directory / file.name)
    if (adapter / CHAT_TEMPLATE_FILE).exists():
        shutil.copyfile(adapter / CHAT_TEMPLATE_FILE, output_directory / CHAT_TEMPLATE_FILE)


def _untie_embeddings(tuned: Any) -> bool:
    """Give the output layer its own weight, or a change to either embedding would be merged into both.

    Return whether the base model ties them.
    """
    head = tuned.get_output_embeddings()
    if not getattr(tuned.config.get_text_config(), "tie_word_embeddings", False):
        return False
    for layer in head.modules():
        if type(layer) is torch.nn.Linear:
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    return True


def _retie_equal_embeddings(model: Any) -> bool:
    """Return whether the adapter left the embeddings equal. Otherwise the model's config is changed to untied."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if torch.equal(embedding.weight.float(), head.weight.float()):
        head.weight = embedding.weight
        return True
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return False


def _keep_config(base: Path, output_directory: Path, is_untied: bool) -> None:
    """transformers 5 would save no top-level `rope_theta`, and Ollama then silently takes 10,000."""
    config, saved = (json.loads((directory / "config.json").read_bytes()) for directory in (base, output_directory))
    if config.get("model_type") == saved["model_type"] and "quantization_config" not in config and not is_untied:
        shutil.copyfile(base / "config.json", output_directory / "config.json")
        return
    if config.get("model_type") != saved["model_type"]:  # Only its text model was loaded.
        config = saved | config.get("text_config", {}) | {name: saved[name] for name in ("model_type", "architectures")}
    config.pop("quantization_config", None)
    if is_untied:
        config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = False
    (output_directory / "config.json").write_text(json.dumps(config, indent=2))


@contextmanager
def _isolate_base_model(base: Path) -> Iterator[Path]:
    """The model without an adapter that lies beside it, which transformers would itself load."""
    with tempfile.TemporaryDirectory() as directory:
        for file in base.iterdir():
            if not file.name.startswith("adapter_"):
                Path(directory, file.name).symlink_to(file.absolute())
        yield Path(directory)


def measure_merge_distances(base: Path, adapter: Path, merged: Path, texts: Sequence[Sequence[int]]) -> MergeDistances:
    """Both are read from their files by plain transformers, in float32, one after the other."""
    with_image_part = was_trained_with_image_part(adapter)
    with _isolate_base_model(base) as directory, _load_in_float32(directory, with_image_part, merged.parent) as model:
        untuned = _compute_log_probabilities(model, texts)
        expected = _compute_log_probabilities(attach_adapter(model, adapter), texts)
    del model
    with _load_in_float32(merged, with_image_part, merged.parent) as model:
        result = _compute_log_probabilities(model, texts)
    return MergeDistances(float((result - expected).abs().max()), float((untuned - expected).abs().max()))


@contextmanager
def _load_in_float32(directory: Path, with_image_part: bool, temporary_directory: Path) -> Iterator[Any]:
    """What does not fit the memory stays on the disk."""
    with tempfile.TemporaryDirectory(dir=temporary_directory) as disk:
        yield load_weights(directory, with_image_part, dtype=torch.float32, device_map="auto", offload_folder=disk)


@torch.no_grad()
def _compute_log_probabilities(model: Any, texts: Sequence[Sequence[int]]) -> torch.Tensor:
    logits = [model(input_ids=torch.tensor([ids], device=model.device)).logits[0].cpu() for ids in texts]
    return torch.cat(logits).log_softmax(-1)
