"""Sample with transformers' `generate`, for the models that cannot share prefixes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from turnahead.engine.adapters import AdapterSwitch
from turnahead.engine.attention import disable_cudnn
from turnahead.engine.drawing import SequenceState, add_tokens

_CONTEXTS_IN_FLIGHT = 8


class PlainSampler:
    def __init__(self, model: Any, context: int) -> None:
        self._model = model
        model.generation_config = GenerationConfig()  # Or the model's own penalties would apply unseen.
        self.adapters = AdapterSwitch(model)
        self.token_budget = _CONTEXTS_IN_FLIGHT * context
        """The rows in flight must total no more tokens than this."""

    @torch.inference_mode()
    def compute_uncached_logits(self, row: SequenceState) -> Tensor:
        logits: Tensor = self._model(torch.tensor([row.ids], device=self._model.device), use_cache=False).logits
        return logits[0, -1]

    @torch.inference_mode()
    def advance_rows(self, rows: Sequence[SequenceState]) -> None:
        """Finish the rows of the commonest length. Padding would change what recurrent layers and LongRoPE give."""
        ((length, _),) = Counter(len(row.ids) for row in rows).most_common(1)
        batch = [row for row in rows if len(row.ids) == length]

        def draw_tokens(_: Tensor, logits: Tensor) -> Tensor:
            going = [index for index, row in enumerate(batch) if not row.done]
            add_tokens([batch[index] for index in going], logits[going])
            drawn = torch.tensor([[row.ids[-1]] for row in batch], device=logits.device)
            return torch.zeros_like(logits).scatter_(1, drawn, 1.0)

        def are_done(ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([row.done for row in batch], device=ids.device)

        ids = torch.tensor([row.ids for row in batch], device=self._model.device)
        with disable_cudnn():
            self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(row.limit for row in batch) - length,
                do_sample=False,
                use_cache=True,
                logits_processor=[draw_tokens],
                stopping_criteria=[are_done],
            )
