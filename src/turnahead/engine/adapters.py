"""Put adapters on a loaded model, and switch between them."""

from pathlib import Path
from typing import Any

from turnahead.errors import BadInput

_TEXT_PART = ".language_model."
"""It is in the layers' names only where a model has another part too."""


def attach_adapter(model: Any, adapter: Path, name: str = "default") -> Any:
    """`model` may already have others."""
    from peft import PeftModel

    # Without the check, PEFT continues with a partial adapter. Weights are read on the CPU and then copied to each
    # layer's device: the default allocates on cuda:0, whichever GPU holds the model.
    options = {"strict_adapter_check": "error", "torch_device": "cpu"}
    try:
        if not isinstance(model, PeftModel):
            return PeftModel.from_pretrained(model, adapter, name, **options)
        model.load_adapter(adapter, name, **options)
    except (RuntimeError, ValueError) as error:
        raise BadInput(f"the adapter in {adapter} does not fit the model: {str(error)[:300]}") from None
    return model


def was_trained_with_image_part(adapter: Path) -> bool:
    """Some models, such as Qwen3.5, load with that part or without, and their layers' names then differ."""
    from peft import load_peft_weights

    return any(_TEXT_PART in name for name in load_peft_weights(str(adapter), device="cpu"))


class AdapterSwitch:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._tuned: Any = None
        self._numbers: dict[Path | None, int] = {None: 0}
        self.number = 0
        """Of the adapter in use. The base model has 0."""

    def use_adapter(self, adapter: Path | None) -> None:
        number = self._numbers.get(adapter, len(self._numbers))
        if number == self.number:
            return
        if adapter is None:
            self._tuned.base_model.disable_adapter_layers()
        else:
            # PEFT finds a weight by the adapter's name, which must therefore not look like a layer's number.
            name = f"adapter_{number}"
            if adapter not in self._numbers:
                self._load_adapter(adapter, name)
                self._numbers[adapter] = number
            self._tuned.base_model.enable_adapter_layers()
            self._tuned.set_adapter(name, inference_mode=True)
        self.number = number

    def _load_adapter(self, adapter: Path, name: str) -> None:
        has_image_part = any(_TEXT_PART in f".{layer}" for layer, _ in self._model.named_modules())
        if not has_image_part and was_trained_with_image_part(adapter):
            raise BadInput(
                f"the adapter in {adapter} was trained on the model with its part for images, which is left out in "
                "this process. Give the adapter's directory as the defender, or serve it with vLLM"
            )
        self._tuned = attach_adapter(self._model if self._tuned is None else self._tuned, adapter, name)
        for key, weight in self._tuned.named_parameters():
            if name in key:
                weight.data = weight.data.to(self._model.dtype)  # The model's precision, as in vLLM.
        self._tuned.eval()
