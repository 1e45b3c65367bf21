"""Model families as tiny random models, sampled and trained by the kit and scored by plain transformers."""

import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSequenceClassification, T5Config
from trl.trainer.utils import add_fused_lm_head

from studies.shrinking import create_tiny_config
from testbed.equality import assert_equals_transformers, compute_log_probability
from testbed.families import FAMILIES, SIZES
from testbed.random_models import END, sample_replies, save_random_model, save_word_tokenizer, write_job
from turnahead.chat import Sampling
from turnahead.engine.drawing import SequenceState
from turnahead.engine.equivalence import check_fused_head, check_prefix_sharing
from turnahead.engine.loading import load_model
from turnahead.engine.sampler import Sampler
from turnahead.engine.tokens import ChatTokenizer
from turnahead.errors import BadInput
from turnahead.training import recipe
from turnahead.training.data import EncodedGroup

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
TRAPS = {
    "phimoe": {"sliding_window": 8, "num_local_experts": 4},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 4, "num_experts": 4},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24, "max_position_embeddings": 200},
}
TRAPS["qwen2_moe"] |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
TRAPS["diffllama"] = {}  # Each layer attends twice.
OTHERS = {
    "seed_oss": {},  # It has dropout.
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.1},
    "recurrent_gemma": {"lru_width": 64, "logits_soft_cap": 0.5},  # TRL does not know this cap's name.
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64, "attention_chunk_size": 8},
    "gemma4_text": FAMILIES["gemma4_text"] | {"final_logit_softcapping": None, "global_head_dim": 32},
    "falcon_mamba": {},  # It has no attention.
    "deepseek_v4": {"n_routed_experts": 8, "moe_intermediate_size": 32, "o_groups": 2, "num_key_value_heads": 1},
}
SCALED_LOGITS = {
    "gemma3_text": {"sliding_window": 8, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "granitemoehybrid": FAMILIES["granitemoehybrid"] | {"layer_types": ["attention"] * 4, "logits_scaling": 4},
    "cohere2": {},
}
EVERY = [*FAMILIES.items(), *TRAPS.items(), *OTHERS.items(), *SCALED_LOGITS.items()]
SHARING = ("gemma3_text", "llama", "mistral", "olmo3", "phi3", "qwen3", "smollm3")


@pytest.mark.parametrize(("kind", "more"), EVERY, ids=[kind for kind, _ in EVERY])
def test_training_and_sampling_equal_plain_transformers(tmp_path, kind, more):
    assert_equals_transformers(save_random_model(tmp_path / "model", kind, 50, **SIZES | more), tmp_path / "work")


@pytest.mark.parametrize("kind", ["mistral3", "cohere2_vision", "fuyu"])  # TRL scales Cohere's logits, and it does not.
def test_multimodal_only_model_is_supported(tmp_path, kind):
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(create_tiny_config(kind)).save_pretrained(tmp_path / "model")
    save_word_tokenizer(tmp_path / "model", 50)
    assert_equals_transformers(tmp_path / "model", tmp_path / "work", auto_class=AutoModelForImageTextToText)


def test_checkpoint_that_lacks_weights_is_rejected_and_not_filled_at_random(tmp_path):
    config = AutoConfig.for_model("llama", vocab_size=50, **SIZES)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"lacks 1 of the weights of a LlamaForCausalLM, such as lm_head\.weight"):
        load_model(tmp_path, "float32")


def test_weights_for_images_are_not_needed(tmp_path):
    whole = AutoModelForImageTextToText.from_config(create_tiny_config("mistral3")).eval()
    weights = {name: weight for name, weight in whole.state_dict().items() if "vision" not in name}
    whole.save_pretrained(tmp_path, state_dict=weights)
    result = compute_log_probability(load_model(tmp_path, "float32", cpu_only=True), [3, 4], [5])
    assert result == pytest.approx(compute_log_probability(whole, [3, 4], [5]), abs=1e-4)


def test_model_of_another_kind_is_rejected_by_name(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(BadInput, match="a t5 model is no causal language model"):
        load_model(tmp_path, "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3", "gemma2", "granite"])
def test_fused_head_is_used_where_equivalent(tmp_path, kind, dtype):
    model = load_model(save_random_model(tmp_path, kind, 50, **SIZES | FAMILIES.get(kind, {})), dtype)
    add_fused_lm_head(model)
    assert check_fused_head(model)


def test_activation_checkpointing_survives_disabled_dropout(tmp_path):
    directory = save_random_model(tmp_path / "model", "seed_oss", 50, **SIZES)
    group = EncodedGroup([2, 3], [[7, END], [9, END]], [(0, 1)])
    job = write_job(directory, tmp_path / "work", 1, [group], batch=1)
    trainer = recipe.build_trainer(job, [group], ChatTokenizer(directory, job.model))
    trainer.args.activation_checkpointing = True  # As on a GPU.
    trainer.compute_reference()
    modes = []
    first_attention = trainer.model.get_base_model().model.layers[0].self_attn
    first_attention.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    trainer.train()
    assert modes == [False, False]


@pytest.mark.parametrize("kind", SHARING)
def test_plain_attention_takes_the_fast_path(tmp_path, kind):
    assert check_prefix_sharing(load_model(save_random_model(tmp_path, kind, 50, **SIZES), "float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "more"), [*TRAPS.items(), ("phimoe", TRAPS["phimoe"] | {"sliding_window": 4096})], ids=[*TRAPS, "wide"]
)
def test_long_range_attention_features_select_the_plain_path(tmp_path, kind, more, dtype):
    assert not check_prefix_sharing(load_model(save_random_model(tmp_path, kind, 50, **SIZES | more), dtype))


@pytest.mark.parametrize(("kind", "more"), SCALED_LOGITS.items(), ids=SCALED_LOGITS)
def test_scaled_or_capped_logits_are_applied_with_shared_prefixes(tmp_path, kind, more):
    model = load_model(save_random_model(tmp_path, kind, 50, **SIZES | more), "float32")
    assert check_prefix_sharing(model)
    with torch.no_grad():
        expected = model(torch.tensor([[3, 4, 5]])).logits[0, -1]
    actual = Sampler(model, 64, 0.01).compute_uncached_logits(
        SequenceState([3, 4, 5], 4, Sampling(1), random.Random(0))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_on_the_plain_path_a_sample_depends_on_its_seed_alone(tmp_path):
    directory = save_random_model(tmp_path, "lfm2", 50, **SIZES | FAMILIES["lfm2"])
    calls = [(None, query, Sampling(8 + seed, 1.0), seed) for query in ("t3", "t4 t5") for seed in range(3)]
    together = sample_replies(directory, calls)
    assert sample_replies(directory, calls[::-1], batch=1)[::-1] == together
    assert len({reply.text for reply in together}) > 2


def test_quantised_checkpoint_is_rejected_by_name(tmp_path):
    config = save_random_model(tmp_path, "llama", 50, **SIZES) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(BadInput, match=r"quantised \(gptq\).*the model that it was made from"):
        load_model(tmp_path, "float32")
