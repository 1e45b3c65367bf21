"""Sampling and training against the libraries' own, on random models, past the sliding window and with sinks."""

import math
import os
import random
from typing import get_args

import orjson
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks.stock import create_stock_trainer
from testbed.random_models import (
    END,
    GPT_OSS,
    SIZES,
    create_groups,
    create_job,
    load_adapter,
    sample_replies,
    save_random_model,
    write_job,
)
from turnahead.chat import Reply, Sampling, user
from turnahead.config.models import Model
from turnahead.config.settings import Loss
from turnahead.engine import sampler
from turnahead.engine.drawing import SequenceState, add_tokens, predict_repetition
from turnahead.engine.equivalence import check_prefix_sharing
from turnahead.engine.loading import load_model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.errors import StageFailed
from turnahead.store import records
from turnahead.training import recipe
from turnahead.training.data import EncodedGroup, SiblingGroup, count_steps, create_batches


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = {"llama": {}, "gpt_oss": GPT_OSS}
    return {
        kind: save_random_model(tmp_path_factory.mktemp(kind), kind, 50, **SIZES, **more)
        for kind, more in kinds.items()
    }


def run_first_step(trainer):
    """The loss and gradients of the first step, from an adapter that is not zero."""
    generator, gradients = torch.Generator().manual_seed(1), {}
    weights = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    for weight in weights.values():
        weight.data.normal_(0, 0.05, generator=generator)

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.update({name: weight.grad.clone() for name, weight in weights.items()})

    trainer.add_callback(GradientRecorder())
    trainer.args.max_grad_norm = 1e9
    trainer.train()
    return trainer.state.log_history[0], gradients


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize(("batching", "pack_tokens", "recompute"), [("shuffled", 50, False), ("siblings", 4000, True)])
def test_loss_and_gradients_equal_stock_trl(models, tmp_path, kind, batching, pack_tokens, recompute):
    job = create_job(models[kind], tmp_path, 1, batch=8, batching=batching, machine={"pack_tokens": pack_tokens})
    actual = recipe.build_trainer(job, create_groups(), ChatTokenizer(job.model_directory, job.model))
    actual.args.activation_checkpointing = actual.args.gradient_checkpointing = recompute  # As on a GPU.
    actual.compute_reference()
    log, gradients = run_first_step(actual)
    stock_log, stock_gradients = run_first_step(
        create_stock_trainer(job, create_groups(), create_batches(create_groups(), job.training, 1, 0), 2)
    )
    assert actual.model.is_activation_checkpointing == recompute
    assert abs(log["loss"] - math.log(2)) > 0.005
    for name in ("loss", "logps/chosen", "logps/rejected", "rewards/chosen"):
        assert log[name] == pytest.approx(stock_log[name], rel=1e-4, abs=1e-5)
    torch.testing.assert_close(gradients, stock_gradients, rtol=1e-3, atol=1e-5)


def test_fresh_adapter_starts_at_ln_2_and_a_long_pair_is_not_cut(models, tmp_path):
    long = EncodedGroup([3, 4] * 700, [[5] * 300, [6] * 300], [(0, 1)])
    job = write_job(models["gpt_oss"], tmp_path, 1, [long], batch=1)
    recipe.run_training(job)
    log = records.load_record(tmp_path / "log.json")
    assert log["loss"][0] == pytest.approx(math.log(2), abs=1e-4)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(job.model_directory)(
            torch.tensor([long.prompt + long.replies[0]])
        ).logits
    assert log["logps/chosen"][0] == pytest.approx(logits[0, 1399:-1].log_softmax(-1)[:, 5].sum().item(), rel=1e-4)


def test_likelihood_term_is_the_chosen_replys_mean_loss(models, tmp_path):
    job = write_job(models["llama"], tmp_path, 1, [EncodedGroup([3], [[5] * 4, [6]], [(0, 1)])], batch=1, likelihood=2)
    recipe.run_training(job)
    log = records.load_record(tmp_path / "log.json")
    assert log["loss"][0] == pytest.approx(math.log(2) - 2 * log["logps/chosen"][0] / 4, rel=1e-4)


def test_missing_pair_is_detected(models, tmp_path):
    with pytest.raises(StageFailed, match="16 pairs, not 17"):
        recipe.run_training(write_job(models["llama"], tmp_path, 1).model_copy(update={"pairs": 17}))


@pytest.mark.parametrize("batching", ["shuffled", "siblings"])
def test_each_epoch_holds_every_pair_once(tmp_path, batching):
    training = create_job(tmp_path, tmp_path, 1600, batch=6, batching=batching).training
    order = [pair for batch in create_batches(create_groups(), training, 6, 0) for pair in batch]
    assert len(set(order[:16])) == len(set(order[16:32])) == 16
    assert order[:16] != order[16:32]
    assert [count_steps(n, training.model_copy(update={"batch": 32})) for n in (10_611, 64, 1)] == [1600, 10, 1]


def test_resume_past_a_partial_checkpoint_gives_the_same_adapter(models, tmp_path):
    whole, broken = (write_job(models["gpt_oss"], tmp_path / n, 8, machine={"checkpoint_steps": 2}) for n in "ab")
    recipe.run_training(whole)

    def raise_at_step(step):
        if step == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recipe.run_training(broken, raise_at_step)
    os.truncate(broken.directory / "checkpoint-6" / "optimizer.pt", 100)
    steps = []
    recipe.run_training(broken, steps.append)
    assert steps[0] == 5
    torch.testing.assert_close(load_adapter(broken), load_adapter(whole), rtol=0, atol=0)
    assert records.load_record(broken.directory / "log.json") == records.load_record(whole.directory / "log.json")


def test_truncated_reply_gets_no_end_token_and_reasoning_can_be_left_out(models):
    tokens = ChatTokenizer(models["llama"], Model(name="random"))
    replies = [Reply("t5", "stop", "t9", [9, 5, END]), Reply("t6", "length", "t9", [9, 6])]
    family = SiblingGroup([user("t3")], [3, END], replies, [(0, 1)])
    assert recipe.encode_group(family, tokens, "sampled").replies == [[9, 5, END], [9, 6]]
    assert recipe.encode_group(family, tokens, "final") == EncodedGroup([3, END], [[5, END], [6]], [(0, 1)])


def create_prompts(count):
    rng = random.Random(1)
    return [" ".join(f"t{rng.randint(2, 4)}" for _ in range(rng.randint(1, 150))) for _ in range(count)]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_greedy_replies_equal_generate_with_and_without_an_adapter(models, tmp_path, kind):
    job = write_job(models[kind], tmp_path, 3, learning_rate=0.02)
    recipe.run_training(job)
    greedy, adapter = Sampling(25, with_tokens=True), tmp_path / "adapter"
    replies = sample_replies(
        models[kind], [(which, text, greedy, 0) for text in create_prompts(3) for which in (adapter, None)]
    )
    base = AutoModelForCausalLM.from_pretrained(models[kind])
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models[kind]), adapter)
    for reply, model in zip(replies, [tuned, base] * 3, strict=True):
        ids = torch.tensor([reply.prompt_ids])
        expected = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=25, do_sample=False
        )
        assert reply.token_ids == expected[0, ids.shape[1] :].tolist()
    assert replies[0] != replies[1]


def test_samples_depend_on_their_seeds_and_not_on_the_batch_or_the_cache(models):
    calls = [(None, text, Sampling(20, 1.0, 0.9), seed) for text in create_prompts(5) for seed in range(3)]
    together = sample_replies(models["gpt_oss"], calls)
    assert sample_replies(models["gpt_oss"], calls[::-1], batch=2, cache_gib=1e-9)[::-1] == together
    assert len({reply.text for reply in together}) > 10


@pytest.mark.parametrize("cache_gib", [1.5, 1e-9])
def test_speculative_decoding_keeps_a_repeating_reply(models, monkeypatch, cache_gib):
    def sample_rows(guess):
        network = load_model(models["llama"], "float64", cpu_only=True)
        passes = []
        network.base_model.register_forward_hook(lambda *_: passes.append(1))
        monkeypatch.setattr(sampler, "predict_repetition", guess)
        engine = sampler.Sampler(network, 1200, cache_gib)
        rows = [SequenceState([5, 6] * 70, 600, Sampling(600, heat), random.Random(0)) for heat in (0.0, 0.7)]
        while going := [row for row in rows if not row.done]:
            engine.advance_rows(going)
        return [row.ids for row in rows], len(passes)

    plain, plain_passes = sample_rows(lambda row: [])
    assert sample_rows(predict_repetition)[0] == plain
    assert sample_rows(lambda row: [7] * min(100, row.limit - len(row.ids)))[0] == plain
    right, passes = sample_rows(lambda row: plain[bool(row.sampling.temperature)][len(row.ids) :])
    assert right == plain
    assert passes < plain_passes / 10


def test_repetition_prediction_stops_at_the_token_limit():
    def predict_tokens(ids):
        return predict_repetition(SequenceState(ids, len(ids) + 5, Sampling(5), random.Random(0), path=[0]))

    assert predict_tokens([9, *[1, 2, 3] * 50, 1]) == [2, 3, 1, 2, 3]
    assert predict_tokens([*[1, 2, 3] * 50, 9, *[1, 2, 3] * 5]) == []


def test_samples_follow_the_models_distribution(models):
    replies = sample_replies(
        models["llama"], [(None, "t3", Sampling(1, 0.7, with_tokens=True), seed) for seed in range(4000)]
    )
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(models["llama"])(torch.tensor([[3, END]])).logits[0, -1]
    shares = torch.bincount(torch.tensor([reply.token_ids[0] for reply in replies]), minlength=50) / 4000
    torch.testing.assert_close(shares, (logits / 0.7).softmax(-1), atol=0.025, rtol=0)


def test_prompt_beyond_the_context_is_an_overflow(models):
    assert sample_replies(models["llama"], [(None, "t3 " * 200, Sampling(5), 0)])[0].finish == "overflow"


def test_attention_never_uses_cudnn(models, monkeypatch):
    allowed, real = [], torch.nn.functional.scaled_dot_product_attention

    def record_attention(*tensors, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*tensors, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_attention)
    sample_replies(models["gpt_oss"], [(None, "t3", Sampling(2), 0)])
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_qwen2_with_large_key_biases_shares_prefixes_in_bfloat16(tmp_path):
    """The real ones have such biases, and their eager attention then loses the scores' differences to rounding."""
    model = AutoModelForCausalLM.from_pretrained(save_random_model(tmp_path, "qwen2", 50, **SIZES))
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data[3::4] = layer.self_attn.k_proj.bias.data[3::4] = 100
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[5, 6, 7, 11, 12, 13]])
    eager, sdpa = (
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation=kind)(ids).logits
        for kind in ("eager", "sdpa")
    )
    assert (eager - sdpa).norm() > 0.2 * sdpa.norm()
    assert check_prefix_sharing(load_model(tmp_path, "bfloat16"))


def test_mxfp4_weights_are_trained_on_as_their_plain_values(tmp_path):
    """gpt-oss's experts come as blocks of 32 four-bit values, each block with a power of two as its scale."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    plain, packed = (
        save_random_model(tmp_path / name, "gpt_oss", 50, **SIZES, **GPT_OSS) for name in ("plain", "packed")
    )
    weights, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    blocks = dict(weights)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = blocks.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator, dtype=torch.uint8)
        weights[name] = (values[codes.long()] / 16).flatten(2).transpose(1, 2).contiguous()
        blocks[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        blocks[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
    save_file(weights, plain / "model.safetensors")
    save_file(blocks, packed / "model.safetensors")
    config = orjson.loads((packed / "config.json").read_bytes())
    (packed / "config.json").write_bytes(orjson.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    logs = []
    for directory in (plain, packed):
        job = write_job(directory, directory / "work", 2)
        recipe.run_training(job.model_copy(update={"model": job.model.model_copy(update={"dtype": "bfloat16"})}))
        logs.append(records.load_record(directory / "work" / "log.json"))
    assert logs[0] == logs[1]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_replies_that_share_histories_and_end_at_different_times_equal_those_made_alone(models, kind):
    rng = random.Random(2)
    histories = [" ".join(f"t{rng.randint(2, 40)}" for _ in range(length)) for length in (3, 40, 90)]
    queries = ["", " t5", " t6 t7 t8 t9 t10"]
    calls = [
        (None, history + query, Sampling(rng.randint(1, 40), 1.0, with_tokens=True), seed)
        for history in histories
        for query in queries
        for seed in range(2)
    ]
    replies = sample_replies(models[kind], calls + calls[:4], batch=8)
    model = AutoModelForCausalLM.from_pretrained(models[kind])
    for (_, _, sampling, seed), reply in zip(calls + calls[:4], replies, strict=True):
        alone = SequenceState(
            list(reply.prompt_ids), len(reply.prompt_ids) + sampling.max_tokens, sampling, random.Random(seed)
        )
        with torch.no_grad():
            for _ in reply.token_ids:
                add_tokens([alone], model(torch.tensor([alone.ids])).logits[:, -1])
        assert alone.ids == reply.prompt_ids + reply.token_ids


@pytest.mark.parametrize("loss", get_args(Loss))
def test_each_loss_and_its_gradients_equal_stock_trl(models, tmp_path, loss):
    smoothing = 0.1 if loss in ("robust", "udpo", "exo_pair") else 0.0
    job = create_job(
        models["llama"], tmp_path, 1, batch=8, loss=loss, label_smoothing=smoothing, machine={"pack_tokens": 50}
    )
    actual = recipe.build_trainer(job, create_groups(), ChatTokenizer(job.model_directory, job.model))
    actual.compute_reference()
    log, gradients = run_first_step(actual)
    batches = create_batches(create_groups(), job.training, 1, 0)
    stock = create_stock_trainer(job, create_groups(), batches, 8, loss_type=[loss], label_smoothing=smoothing)
    stock_log, stock_gradients = run_first_step(stock)
    assert log["loss"] == pytest.approx(stock_log["loss"], rel=1e-3)
    largest = max(gradient.abs().max() for gradient in stock_gradients.values())
    torch.testing.assert_close(gradients, stock_gradients, rtol=1e-3, atol=1e-4 * largest)
