"""Train and sample a model with the kit, and compare with what plain transformers computes."""

import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from testbed.random_models import END, sample_replies, write_job
from turnahead.chat import Sampling
from turnahead.store import records
from turnahead.training import recipe
from turnahead.training.data import EncodedGroup


@torch.no_grad()
def compute_reply_logits(model, prompt, reply):
    return model(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def compute_token_log_probabilities(model, prompt, reply):
    return compute_reply_logits(model, prompt, reply).log_softmax(-1)[range(len(reply)), reply]


def compute_log_probability(model, prompt, reply):
    return compute_token_log_probabilities(model, prompt, reply).sum().item()


def assert_equals_transformers(directory, work, length=30, auto_class=AutoModelForCausalLM):
    prompt = random.Random(0).choices(range(2, 40), k=length)
    group = EncodedGroup(prompt, [[7, 8, 9, END], [9, 9, END]], [(0, 1)])
    job = write_job(directory, work, 2, [group], batch=1, learning_rate=0.02)
    recipe.run_training(job)
    base = auto_class.from_pretrained(directory)
    logged = records.load_record(job.directory / "log.json")["logps/chosen"]
    assert logged[0] == pytest.approx(compute_log_probability(base, prompt, group.replies[0]), abs=1e-3), (
        "it scores otherwise"
    )
    assert logged[1] != pytest.approx(logged[0], abs=1e-3), "it learns nothing"

    adapter, greedy = job.directory / "adapter", Sampling(5, with_tokens=True)
    queries = ["t3 t4 t5", "t6 t7 t8", " ".join(f"t{token}" for token in prompt)]
    replies = sample_replies(
        directory, [(which, query, greedy, 0) for which in (None, adapter) for query in queries], exact=False
    )
    tuned = PeftModel.from_pretrained(auto_class.from_pretrained(directory), adapter)
    for reply, model in zip(replies, [base] * 3 + [tuned] * 3, strict=True):
        likeliest = compute_reply_logits(model, reply.prompt_ids, reply.token_ids).argmax(-1).tolist()
        assert reply.token_ids == likeliest, "it samples otherwise"
