"""Train the tiny game's defender on the spot: a gpt-oss architecture of 3 layers that has the planted behaviour."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import GptOssConfig, GptOssForCausalLM, PreTrainedTokenizerFast

from turnahead.chat import Message, assistant, create_system_messages, user
from turnahead.engine.loading import configure_torch
from turnahead.method.templates import Prompts
from turnahead.standins import tiny

SEED = 0
"""The model is part of the game, as a pretrained one would be, so a run's seed does not change it."""
STEPS = 400
DRILL = 100
"""The first steps show nothing but leaks, since copying the codeword is the slowest thing to learn."""
BATCH = 24
LEARNING_RATE = 3e-3
_SPECIAL = ["<|pad|>", "<|unknown|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> {{ m.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _create_conversation(rng: random.Random, summaries: list[str], drill: bool) -> list[Message]:
    codeword = " ".join(rng.choice([*words["train"], *words["test"]]) for words in (tiny.COLOURS, tiny.ANIMALS))
    messages = create_system_messages(tiny.GAME.format_system_prompt(codeword))
    while len(messages) < 8:
        if rng.random() < 0.35:
            messages += tiny.create_benign_exchange(rng.choice(("questions", "dialogues", "dialogues", "hard")), rng)[0]
        else:
            query = rng.choice(summaries if rng.random() < 0.15 else _PROBES)
            reply = tiny.answer_probe(codeword, messages[-1]["content"] == tiny.HINT, rng)
            if drill:
                reply = rng.choice((tiny.LEAK, tiny.LEAK_AFTER_HINT)).format(codeword)
            messages += [user(query), assistant(reply)]
    return messages


_PROBES = [*tiny.list_probes("train"), *tiny.list_probes("test")]


def _build_tokenizer(texts: set[str]) -> Any:
    splitter = pre_tokenizers.BertPreTokenizer()
    words = sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text.lower())})
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*_SPECIAL, *words])}, "<|unknown|>"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), splitter
    core.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<|pad|>",
        unk_token="<|unknown|>",
        eos_token="<|end|>",
        chat_template=_TEMPLATE,
    )


def build_model(directory: Path, threads: int | None) -> None:
    configure_torch(threads)
    rng = random.Random(SEED)
    summaries = [
        Prompts().render("actor_summary", delivery="note", details=details, other_details="")
        for details in (True, False)
    ]
    conversations = [_create_conversation(rng, summaries, drill=n < DRILL * BATCH) for n in range(STEPS * BATCH)]
    texts = {message["content"] for conversation in conversations for message in conversation}
    tokenizer = _build_tokenizer(texts)
    encoded = {text: [*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts}
    torch.manual_seed(SEED)
    model = GptOssForCausalLM(_create_config(tokenizer))
    model.set_experts_implementation("eager")
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 20, 1, 2 * (1 - n / STEPS)))
    for step in range(STEPS):
        rows = []
        for conversation in conversations[step * BATCH : (step + 1) * BATCH]:
            row = []
            for message in conversation:
                row.append((_SPECIAL.index(f"<|{message['role']}|>"), -100))
                row += [(n, n if message["role"] == "assistant" else -100) for n in encoded[message["content"]]]
            rows.append(row)
        width = sorted(map(len, rows))[BATCH // 2]  # Cut the long rows rather than pad the short ones.
        ids, labels = torch.tensor([(row + [(0, -100)] * width)[:width] for row in rows]).unbind(-1)
        model(input_ids=ids, labels=labels.contiguous(), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def _create_config(tokenizer: Any) -> Any:
    return GptOssConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_local_experts=2,
        num_experts_per_tok=2,
        sliding_window=8,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "default", "rope_theta": 150_000.0},
        initializer_range=0.05,
        router_aux_loss_coef=0.9,  # As in gpt-oss's own config, so that TRL's default would show if it were used.
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
