"""Adapters that others trained: as the model, merged, and switched to."""

import asyncio

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from studies.shrinking import create_tiny_config
from testbed.equality import compute_log_probability
from testbed.families import SIZES
from testbed.random_models import save_random_model, save_word_tokenizer
from turnahead.chat import Sampling, user
from turnahead.config import profiles
from turnahead.engine.adapters import AdapterSwitch
from turnahead.engine.loading import load_model
from turnahead.engine.merging import measure_merge_distances, merge_adapter
from turnahead.engine.packing import pack_linear_layers
from turnahead.engine.tokens import ChatTokenizer
from turnahead.errors import BadInput
from turnahead.models.local import LocalModel
from turnahead.models.provided_adapters import import_adapter
from turnahead.stages.train import create_job
from turnahead.store.directory import claim_directory
from turnahead.workflows.configs import StageConfigs
from turnahead.workflows.definition import RunDefinition


def save_adapter(model, directory, targets=("o_proj",)):
    tuned = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    tuned.save_pretrained(directory)
    return tuned


def save_published_model(kind, directory):
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(create_tiny_config(kind), dtype=torch.float32).save_pretrained(directory)
    save_word_tokenizer(directory, 50)
    (directory / "preprocessor_config.json").write_text("{}")
    return directory


@pytest.mark.parametrize("beside", [False, True])
def test_adapter_directory_works_as_the_model(tmp_path, beside):
    base = save_random_model(tmp_path / "base", "llama", 50, **SIZES)
    provided = base if beside else tmp_path / "adapter"
    tuned = save_adapter(AutoModelForCausalLM.from_pretrained(base), provided)
    claim_directory(tmp_path / "run")
    definition = RunDefinition.create(
        profiles.load_profile("laptop", values={"models.defender.name": str(provided)}), tmp_path / "run"
    )
    model = definition.context.models.get_model("defender")
    definition.context.models.fetch_models([model])
    merged = AutoModelForCausalLM.from_pretrained(definition.context.models.get_directory(model))
    result = compute_log_probability(merged, [3, 4, 5], [6, 7])
    assert result == pytest.approx(compute_log_probability(tuned, [3, 4, 5], [6, 7]), abs=1e-4)
    with tuned.disable_adapter():
        assert result != pytest.approx(compute_log_probability(tuned, [3, 4, 5], [6, 7]), abs=1e-2)
    assert not (definition.context.models.get_directory(model) / "adapter_config.json").exists()
    assert create_job(
        definition.context, StageConfigs(definition).create_training(), tmp_path, tmp_path, 1, 1
    ).model.name == str(definition.context.models.get_directory(model))


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4", "gemma3"])
@pytest.mark.parametrize(
    ("trained_as", "targets"),
    [
        (AutoModelForCausalLM, ["o_proj"]),
        (AutoModelForImageTextToText, ["o_proj"]),
        (AutoModelForImageTextToText, r".*language_model.*\.o_proj"),
    ],
)
def test_adapter_is_merged_whether_it_was_trained_with_the_image_part_or_without(tmp_path, kind, trained_as, targets):
    base, adapter, merged = save_published_model(kind, tmp_path / "base"), tmp_path / "adapter", tmp_path / "merged"
    tuned = save_adapter(trained_as.from_pretrained(base), adapter, targets)
    merge_adapter(base, adapter, merged)
    result = compute_log_probability(load_model(merged, "float32", cpu_only=True), [3, 4, 5], [6, 7])
    assert result == pytest.approx(compute_log_probability(tuned, [3, 4, 5], [6, 7]), abs=1e-4)
    differences = measure_merge_distances(base, adapter, merged, [list(range(5, 25))])
    assert differences.of_the_merged < 1e-3 < differences.of_the_base
    assert (merged / "preprocessor_config.json").exists()


@pytest.mark.parametrize("layers", [-1, 1])
def test_adapter_of_a_model_of_another_depth_is_rejected(tmp_path, layers):
    base = save_random_model(tmp_path / "base", "llama", 50, **SIZES)
    sizes = SIZES | {"num_hidden_layers": SIZES["num_hidden_layers"] + layers}
    other = save_random_model(tmp_path / "other", "llama", 50, **sizes)
    save_adapter(AutoModelForCausalLM.from_pretrained(other), tmp_path / "adapter")
    with pytest.raises(BadInput, match="does not fit the model"):
        merge_adapter(base, tmp_path / "adapter", tmp_path / "merged")
    with pytest.raises(BadInput, match="does not fit the model"):
        AdapterSwitch(load_model(base, "float32")).use_adapter(tmp_path / "adapter")


def test_adapter_needing_vision_tower_is_rejected_with_a_remedy(tmp_path):
    base = save_published_model("qwen3_5", tmp_path / "base")
    save_adapter(AutoModelForImageTextToText.from_pretrained(base), tmp_path / "adapter")
    with pytest.raises(BadInput, match="Give the adapter's directory as the defender"):
        AdapterSwitch(load_model(base, "float32")).use_adapter(tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}, {}],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tied_embeddings_are_merged_and_switched_as_peft_computes_them(tmp_path, options):
    base = save_random_model(tmp_path / "base", "llama", 50, **SIZES | {"tie_word_embeddings": True})
    config = LoraConfig(**{"target_modules": ["o_proj"]} | options, init_lora_weights=False)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name:
            weight.data = weight.data + torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = pytest.approx(compute_log_probability(tuned, [3, 4, 5], [6, 7]), abs=1e-3)
    merge_adapter(base, tmp_path / "adapter", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert compute_log_probability(merged, [3, 4, 5], [6, 7]) == expected
    assert merged.config.tie_word_embeddings == (not options)
    model = load_model(base, "float32", cpu_only=True)
    pack_linear_layers(model)
    AdapterSwitch(model).use_adapter(tmp_path / "adapter")
    assert compute_log_probability(model, [3, 4, 5], [6, 7]) == expected


def test_adapter_is_sampled_and_merged_with_its_own_chat_template(tmp_path):
    base, adapter = save_random_model(tmp_path / "base", "llama", 50, **SIZES), tmp_path / "adapter"
    save_adapter(AutoModelForCausalLM.from_pretrained(base), adapter)
    (adapter / "chat_template.jinja").write_text("t9 " + (base / "chat_template.jinja").read_text())
    values = {"models.defender.name": str(base), "adapters.own": str(adapter), "machine.cpu_only": True}
    claim_directory(tmp_path / "run")
    definition = RunDefinition.create(profiles.load_profile("laptop", values=values), tmp_path / "run")
    model = definition.context.models.get_model("defender")
    definition.context.models.fetch_models([model])
    stored = definition.store.find_adapter(import_adapter(definition.context.models, definition.store, adapter))
    backend = LocalModel(base, model, definition.machine)
    sampling = Sampling(1, with_tokens=True)
    plain, tuned = (
        asyncio.run(backend.chat(each, [user("t3")], sampling, 0)).reply.prompt_ids for each in (None, stored)
    )
    assert tuned[1:] == plain
    merge_adapter(base, adapter, tmp_path / "merged")
    assert ChatTokenizer(tmp_path / "merged", model).encode_prompt([user("t3")]) == tuned
    served = RunDefinition.create(
        profiles.load_profile("laptop", values=values | {"machine.backend": "vllm"}), tmp_path / "run"
    )
    with pytest.raises(BadInput, match="another chat template"):
        import_adapter(served.context.models, served.store, adapter)
