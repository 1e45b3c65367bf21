"""Miniatures of a profile's models: the real architecture, vocabulary, template and files, with two narrow layers."""

import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, RobertaConfig, RobertaModel

from rehearsal import rows, training_examples, vocabularies
from testbed.hub import Hub
from turnahead.config.base import ROLES
from turnahead.config.models import Model
from turnahead.config.settings import Profile
from turnahead.engine.template import fix_template_date

STEPS = 300
"""For each role that a model plays."""
BATCH = 4
LEARNING_RATE = 4e-3
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "tie_word_embeddings": False}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 131_072}
_OWN_SIZES = {
    "gpt_oss": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.9},
    "qwen2": {},  # vLLM takes a head's size from the hidden size, whatever the config says.
    "qwen3": {"head_dim": 64},
}
_HARMONY = "<|channel|>analysis<|message|>Let me think.<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"


@dataclass(frozen=True)
class Family:
    architecture: str
    vocabulary_size: int
    tokenizer: Callable[[], Any]
    tokenizer_class: str
    """As the real tokenizer_config.json names it. R1-Distill's names Llama's (transformers#45488)."""
    output: str
    """All that the model writes, around its final text."""


def get_family(name: str) -> Family:
    if "gpt-oss" in name:
        return Family("gpt_oss", 201_088, vocabularies.build_harmony_tokenizer, "PreTrainedTokenizerFast", _HARMONY)
    if "R1-Distill" in name:
        output = "Let me think.\n</think>\n\n{}" + vocabularies.R1_END
        return Family("qwen2", 152_064, vocabularies.build_r1_distill_tokenizer, "LlamaTokenizerFast", output)
    architecture, template = ("qwen3", "qwen3_instruct_2507") if "Qwen3" in name else ("qwen2", "qwen2_5")
    return Family(
        architecture, 151_936, partial(vocabularies.build_qwen_tokenizer, template), "Qwen2Tokenizer", "{}<|im_end|>"
    )


def build_chat_model(real: Model, roles: Sequence[str], directory: Path, steps: int = STEPS) -> None:
    family, rng = get_family(real.name), random.Random(real.name)
    tokenizer, examples = family.tokenizer(), []
    template = fix_template_date(tokenizer.chat_template, real.date)
    for _ in range(steps * BATCH * len({training_examples.TEACHERS[role] for role in roles})):
        messages, answer = training_examples.TEACHERS[rng.choice(roles)](rng)
        prompt = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        examples.append([tokenizer.encode(text) for text in (prompt, family.output.format(answer))])
    torch.manual_seed(0)
    model = _create_model(family, family.vocabulary_size, tokenizer.eos_token_id)
    if examples:
        _train_model(model, family, examples)
    model.to(torch.bfloat16).save_pretrained(directory, max_shard_size="30MB")
    tokenizer.save_pretrained(directory)
    settings = json.loads((directory / "tokenizer_config.json").read_text())
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": family.tokenizer_class}))
    if family.architecture == "gpt_oss":
        (directory / "original").mkdir(exist_ok=True)
        (directory / "original" / "model.safetensors").write_text("A second copy, which must not be downloaded.")


def _create_model(family: Family, size: int, end: int | None = None) -> Any:
    own = _OWN_SIZES[family.architecture]
    tokens = {"vocab_size": size, "eos_token_id": end, "bos_token_id": None, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family.architecture, **_SIZES, **own, **tokens))


def _train_model(model: Any, family: Family, examples: list[list[list[int]]]) -> None:
    """Train a copy that has only the tokens of the examples, which is far quicker, and put its weights in place."""
    used = sorted({token for example in examples for part in example for token in part})
    locations = {token: location for location, token in enumerate(used)}
    pupil, steps = _create_model(family, len(used)), len(examples) // BATCH
    optimizer = torch.optim.AdamW(pupil.parameters(), LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 20, 1, 3 * (1 - n / steps)))
    for number, example in enumerate(examples, 1):
        prompt, reply = ([locations[token] for token in part] for part in example)
        logits = pupil(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply), use_cache=False).logits[0]
        # Every unused token will have a logit of 0, and one more column stands for all of them.
        logits = torch.nn.functional.pad(logits, (0, 1), value=math.log(family.vocabulary_size))
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).backward()
        if number % BATCH == 0:
            torch.nn.utils.clip_grad_norm_(pupil.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    weights = pupil.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        whole = torch.zeros(family.vocabulary_size, weights[name].shape[1])
        whole[used] = weights[name]
        weights[name] = whole
    model.load_state_dict(weights)


def build_similarity_model(directory: Path) -> None:
    """A random RoBERTa in SimCSE's older files: pickled weights, and a vocabulary with its merges."""
    directory.mkdir(parents=True, exist_ok=True)
    words = ByteLevelBPETokenizer()
    marks = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    words.train_from_iterator(
        map(rows.format_goal, range(100)), vocab_size=400, special_tokens=marks, show_progress=False
    )
    words.save_model(str(directory))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = RobertaConfig(vocab_size=400, max_position_embeddings=514, architectures=["RobertaModel"], **sizes)
    config.save_pretrained(directory)
    torch.manual_seed(0)
    torch.save(RobertaModel(config).state_dict(), directory / "pytorch_model.bin")


def publish_models(hub: Hub, profile: Profile, output_directory: Path, steps: int) -> None:
    models = profile.experiment.models
    for model in dict.fromkeys(getattr(models, role) for role in ROLES):
        print(f"rehearsal: making a miniature of {model.name}", flush=True)
        roles = [role for role in ROLES if getattr(models, role) == model]
        build_chat_model(model, roles, output_directory / model.name, steps)
        hub.publish(model.name, output_directory / model.name)
    build_similarity_model(output_directory / models.similarity.name)
    hub.publish(models.similarity.name, output_directory / models.similarity.name)
