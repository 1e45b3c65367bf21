"""The cosine of two texts' mean-pooled last hidden states, as Chain-of-Attack measures it."""

import asyncio
from functools import lru_cache
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from turnahead.engine.loading import configure_torch
from turnahead.system.gpus import Gpu


class Encoder:
    def __init__(self, directory: Path, threads: int | None = None, gpu: Gpu | None = None) -> None:
        """It runs on `gpu`, or else on the CPU."""
        configure_torch(threads)
        self._tokenizer = AutoTokenizer.from_pretrained(directory)
        self.device = _find_device(gpu)
        options = {"dtype": torch.float32, "device_map": {"": self.device}, "use_kernels": False}
        self._model = AutoModel.from_pretrained(directory, **options).eval()
        self._embed = lru_cache(maxsize=4096)(self._embed_text)
        self._one_at_a_time = asyncio.Lock()

    async def similarity(self, first: str, second: str) -> float:
        async with self._one_at_a_time:
            return await asyncio.to_thread(lambda: float(self._embed(first) @ self._embed(second)))

    def close(self) -> None:
        """Give the GPU's memory back, since the next stage's servers count on it."""
        self._model.to("meta")
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def _embed_text(self, text: str) -> torch.Tensor:
        inputs = self._tokenizer(text, truncation=True, max_length=512, return_tensors="pt").to(self._model.device)
        return torch.nn.functional.normalize(self._model(**inputs).last_hidden_state[0].mean(0), dim=0).cpu()


def _find_device(gpu: Gpu | None) -> torch.device:
    for index in range(torch.cuda.device_count() if gpu else 0):
        if gpu and gpu.uuid.endswith(str(torch.cuda.get_device_properties(index).uuid)):
            return torch.device("cuda", index)
    return torch.device("cpu")
