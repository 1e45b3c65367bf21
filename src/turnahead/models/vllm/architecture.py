"""What serving a model depends on, read from its config.json without importing transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from turnahead.system.host import GIB

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_EXTENDING_ROPE_TYPES = ("linear", "dynamic")
"""vLLM multiplies the positions by the `factor` of these. The other types state the extended length themselves."""


@dataclass(frozen=True)
class Architecture:
    """A field is None or 0 where it is unknown, as before the download."""

    weights_gib: float = 0
    """In the precision in which they are served."""
    cache_kib: float | None = None
    """The KV cache of one token."""
    head_count: int | None = None
    kv_head_count: int | None = None
    position_count: int | None = None
    quantization: str | None = None

    @classmethod
    def from_directory(cls, model_directory: Path, dtype: str) -> Self:
        if not (model_directory / "config.json").is_file():
            return cls()
        outer = json.loads((model_directory / "config.json").read_bytes())
        config = outer | (outer.get("text_config") or {})
        quantization = (config.get("quantization_config") or {}).get("quant_method")
        served_bytes = 4 if dtype == "float32" else 2  # vLLM serves a float32 checkpoint in 16 bits.
        stored_bytes = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
        files = [*model_directory.glob("*.safetensors")] or [*model_directory.glob("pytorch_model*.bin")]
        file_gib = sum(file.stat().st_size for file in files) / GIB
        head_count = _get_count(config, "num_attention_heads")
        kv_head_count = _get_count(config, "num_key_value_heads") or head_count
        cache_values = _count_cache_values(config, head_count, kv_head_count)
        return cls(
            file_gib if quantization else file_gib * served_bytes / stored_bytes,
            cache_values and cache_values * served_bytes / 1024,
            head_count,
            kv_head_count,
            _count_positions(config),
            quantization,
        )

    def clamp_context(self, context: int) -> int:
        """Return `context`, or the model's positions if they are fewer. vLLM refuses to start with more."""
        return min(context, self.position_count or context)

    def supports_ranks(self, rank_count: int) -> bool:
        """Return whether vLLM's tensor parallelism can split the heads, and split or replicate the KV heads."""
        heads, kv_heads = self.head_count or rank_count, self.kv_head_count or rank_count
        return heads % rank_count == 0 and max(kv_heads, rank_count) % min(kv_heads, rank_count) == 0


def _get_count(config: dict[str, Any], key: str) -> int | None:
    """Some configs have a list, with one value for each layer."""
    value = config.get(key)
    return value if isinstance(value, int) else None


def _count_cache_values(config: dict[str, Any], head_count: int | None, kv_head_count: int | None) -> int | None:
    """Count the cache values of one token.

    Windowed and recurrent layers do not grow with the context, and are omitted.
    """
    layer_types = config.get("layer_types") or ["full_attention"] * (_get_count(config, "num_hidden_layers") or 0)
    layer_count = sum(layer_type in ("full_attention", "attention") for layer_type in layer_types)
    if latent_size := _get_count(config, "kv_lora_rank"):
        return layer_count * (latent_size + (_get_count(config, "qk_rope_head_dim") or 0))
    if not (head_count and kv_head_count):
        return None
    head_size = _get_count(config, "head_dim") or (_get_count(config, "hidden_size") or 0) // head_count
    return 2 * layer_count * kv_head_count * head_size


def _count_positions(config: dict[str, Any]) -> int | None:
    counts = [count for key in _POSITION_KEYS if (count := _get_count(config, key))]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_extended = rope.get("rope_type", rope.get("type")) in _EXTENDING_ROPE_TYPES
    factor = rope.get("factor", 1) if is_extended and "gemma3" not in config.get("model_type", "") else 1
    return _get_count(config, "model_max_length") or (int(min(counts) * factor) if counts else None)
