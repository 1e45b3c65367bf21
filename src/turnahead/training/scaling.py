"""An adapter at another strength."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

_WEIGHTS = "adapter_model.safetensors"


def write_scaled(adapter: Path, scale: float, into: Path) -> Path:
    """The weights are scaled and not the config, since an adapter is known by the digest of its weights."""
    weights = load_file(adapter / _WEIGHTS)
    scaled = {name: scale * tensor if "lora_B" in name else tensor for name, tensor in weights.items()}
    save_file(scaled, into / _WEIGHTS, metadata={"format": "pt"})
    shutil.copyfile(adapter / "adapter_config.json", into / "adapter_config.json")
    return into / _WEIGHTS
