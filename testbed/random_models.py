"""Small models with random weights, and training jobs and sampling calls on them."""

import asyncio
import random
from pathlib import Path
from typing import Any

import orjson
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from turnahead.chat import Reply, user
from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.config.settings import Training
from turnahead.engine.loading import configure_torch
from turnahead.models.local import LocalModel
from turnahead.training.data import EncodedGroup, SiblingGroup
from turnahead.training.job import TrainingJob

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
GPT_OSS = {"sliding_window": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.9}
END = 1
"""Stock TRL adds the end token to every reply, so the replies given to both must end with it."""


def save_random_model(directory: Path, kind: str, vocab_size: int, **sizes: Any) -> Path:
    configure_torch()
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=vocab_size, pad_token_id=0, eos_token_id=END, bos_token_id=0, **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "sinks" in name:
            torch.nn.init.normal_(weight, 1, 1)
    model.save_pretrained(directory)
    save_word_tokenizer(directory, vocab_size)
    return directory


def save_word_tokenizer(directory: Path, vocab_size: int) -> None:
    core = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": END} | {f"t{n}": n for n in range(2, vocab_size)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<pad>", eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(directory)


def create_job(
    model: Path, directory: Path, steps: int, dtype: str = "float32", machine: Any = None, **training: Any
) -> TrainingJob:
    settings = {"learning_rate": 1e-3, "beta": 0.1, "batch": 32, "max_epochs": 5, "max_steps": steps} | training
    return TrainingJob(
        model_directory=model,
        model=Model(name="random", dtype=dtype),
        groups=directory / "families.jsonl",
        tokens="sampled",
        pairs=0,
        steps=steps,
        seed=0,
        training=Training(**settings),
        machine=Machine(**(machine or {})),
        directory=directory,
    )


def create_groups(longest=150):
    rng = random.Random(0)

    def draw_tokens(maximum):
        return rng.choices(range(2, 6 if maximum < 60 else 50), k=rng.randint(1, maximum))

    pairs = [(0, 2), (0, 3), (1, 2), (1, 3)]
    return [
        EncodedGroup([9, 9, *draw_tokens(longest)], [[*draw_tokens(40), END] for _ in range(4)], pairs)
        for _ in range(4)
    ]


def write_job(model, directory, steps, encoded=None, **settings):
    encoded = encoded or create_groups()
    job = create_job(model, directory, steps, **{"batch": 6} | settings)
    directory.mkdir(exist_ok=True)
    rows = [SiblingGroup([], f.prompt, [Reply("r", token_ids=ids) for ids in f.replies], f.pairs) for f in encoded]
    job.groups.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    return job.model_copy(update={"pairs": sum(len(family.pairs) for family in encoded)})


def load_adapter(job):
    return load_file(job.directory / "adapter" / "adapter_model.safetensors")


def sample_replies(directory, calls, exact=True, **machine):
    async def run_calls():
        model = LocalModel(directory, Model(name="random", context=200, dtype="float32"), Machine(**machine), exact)
        answers = await asyncio.gather(*(model.chat(adapter, [user(text)], *rest) for adapter, text, *rest in calls))
        return [answer.reply for answer in answers]

    return asyncio.run(run_calls())
