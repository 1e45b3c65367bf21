"""The compiled path and the packed experts against the uncompiled path, on a CPU.

FlexAttention's backward pass runs there only unfused, so the graphs are traced and then run eagerly.
"""

import random
import sys
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from gpucheck.checkpoints import SCALES, write_checkpoint
from testbed.random_models import GPT_OSS, SIZES, create_groups, load_adapter, save_random_model, write_job
from turnahead.engine import flex_attention as tree_attention
from turnahead.engine.tokens import ChatTokenizer
from turnahead.store import records
from turnahead.training import path_selection, recipe
from turnahead.training.compiled import CompiledPath
from turnahead.training.data import EncodedGroup, count_tokens

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
MODELS = {"llama": {}, "gpt_oss": GPT_OSS, "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0}}
PACK_TOKENS = 512


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are traced."""
    monkeypatch.setattr(sys.modules[flex_attention.__module__], "_validate_device", lambda *tensors: None)
    torch.compiler.reset()
    return []


def create_path(graphs, model):
    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return CompiledPath(model, PACK_TOKENS, record_graph)


def build_trainer(directory, kind):
    job = write_job(save_random_model(directory / "model", kind, 50, **SIZES, **MODELS[kind]), directory / "work", 3)
    return recipe.build_trainer(job, create_groups(), ChatTokenizer(job.model_directory, job.model))


def set_timings(monkeypatch, *seconds):
    """Replace the measured times, in the order uncompiled and compiled."""
    remaining, measure_pass = list(seconds), path_selection._measure_pass

    def measure_with_fixed_time(*arguments):
        measurement = measure_pass(*arguments)
        return path_selection._Measurement(measurement.log_probabilities, measurement.gradient, remaining.pop(0))

    monkeypatch.setattr(path_selection, "_measure_pass", measure_with_fixed_time)


@pytest.mark.parametrize(("kind", "activation_budget"), [("llama", 0), ("gpt_oss", 512), ("granite", 10**6)])
def test_compiled_loss_and_gradient_equal_the_uncompiled(tmp_path, graphs, kind, activation_budget):
    trainer = build_trainer(tmp_path, kind)
    pairs = trainer.batches[0]
    with path_selection._perturb_adapter(trainer.model):
        trainer.compute_reference()
        expected = path_selection._measure_pass(trainer, pairs)
        trainer.set_compiled_path(path := create_path(graphs, trainer.model.get_base_model()))
        path.activation_budget = activation_budget
        actual = path_selection._measure_pass(trainer, pairs)
    assert graphs
    assert expected.gradient.count_nonzero() == expected.gradient.numel()
    torch.testing.assert_close(actual.log_probabilities, expected.log_probabilities, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(actual.gradient, expected.gradient, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("kind", "attention_type_count"), [("llama", 1), ("gpt_oss", 2)])
def test_layers_share_one_graph_for_each_attention_type_across_packs(tmp_path, graphs, kind, attention_type_count):
    trainer = build_trainer(tmp_path, kind)
    trainer.compute_reference()
    trainer.set_compiled_path(path := create_path(graphs, trainer.model.get_base_model()))
    path.get_padded_size = lambda token_count: PACK_TOKENS
    packs = [pack for batch in trainer.batches for pack in trainer.create_packs(batch)]
    for pack in packs:
        trainer.compute_pair_values(trainer.model, pack)[0].sum().backward()
    assert len({count_tokens(trainer.groups, pack) for pack in packs}) > 2
    assert len(graphs) == attention_type_count  # With `fullgraph`, a graph break would have raised.


def test_selected_path_trains_the_same_adapter(tmp_path, graphs, monkeypatch):
    model_directory = save_random_model(tmp_path / "model", "llama", 50, **SIZES)
    plain, compiled = (write_job(model_directory, tmp_path / name, 3) for name in ("plain", "compiled"))
    recipe.run_training(plain)
    build = recipe.build_trainer

    def build_and_select(*arguments):
        path_selection.select_path(trainer := build(*arguments), partial(create_path, graphs))
        return trainer

    set_timings(monkeypatch, 3.0, 1.0)
    monkeypatch.setattr(recipe, "build_trainer", build_and_select)
    recipe.run_training(compiled)
    path = records.load_record(compiled.directory / "performance.json")["path"]
    assert "compiled, with 0 layers recomputed: 3.0 times as fast" in path
    torch.testing.assert_close(load_adapter(compiled), load_adapter(plain), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("fault", "reason"), [("slow", "only 0.5 times"), ("wrong", "differs"), ("error", "failed")])
def test_slower_wrong_or_failing_compilation_is_not_used(tmp_path, graphs, monkeypatch, fault, reason):
    trainer, build_mask = build_trainer(tmp_path, "llama"), tree_attention._build_block_mask
    faults = {
        "slow": build_mask,
        "wrong": lambda positions, ends, window: build_mask(positions, ends, 3),
        "error": None,
    }
    monkeypatch.setattr(tree_attention, "_build_block_mask", faults[fault])
    set_timings(monkeypatch, 1.0, 2.0 if fault == "slow" else 0.1)
    path_selection.select_path(trainer, partial(create_path, graphs))
    assert "not compiled" in trainer.describe_path()
    assert reason in trainer.describe_path()
    graphs.clear()
    trainer.compute_reference()
    trainer.train()
    assert (graphs, trainer.state.log_history[0]["rewards/chosen"]) == ([], pytest.approx(0, abs=1e-5))


def test_packs_hold_each_pair_once_and_are_well_filled(tmp_path, graphs):
    rng, path = random.Random(0), CompiledPath(build_trainer(tmp_path, "llama").model.get_base_model())
    groups = [
        EncodedGroup([2] * rng.randint(50, 3000), [[3] * rng.randint(20, 1500) for _ in range(2)], [(0, 1)])
        for _ in range(320)
    ]
    batches = [[(index, 0, 1) for index in range(start, start + 32)] for start in range(0, 320, 32)]
    packs = [pack for batch in batches for pack in path.create_packs(groups, batch)]
    path.close()
    assert sorted(pair for pack in packs for pair in pack) == [pair for batch in batches for pair in batch]
    sizes = [count_tokens(groups, pack) for pack in packs]
    assert {path.get_padded_size(size) for size in sizes} <= {2048, 4096, 8192}
    assert sum(sizes) > 0.9 * sum(map(path.get_padded_size, sizes))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_packed_experts_give_the_loss_and_gradient_of_dequantized_ones(tmp_path, graphs, monkeypatch, is_compiled):
    write_checkpoint(SCALES["miniature"].defender, tmp_path / "model", torch.device("cpu"))
    job, measurements = write_job(tmp_path / "model", tmp_path / "work", 1), []
    for is_packed in (False, True):
        monkeypatch.setattr(recipe, "should_pack_experts", lambda *_, is_packed=is_packed: is_packed)
        trainer = recipe.build_trainer(job, create_groups(), ChatTokenizer(job.model_directory, job.model))
        assert ("experts packed" in trainer.describe_path()) == is_packed
        trainer.compute_reference()
        if is_packed and is_compiled:
            trainer.set_compiled_path(path := create_path(graphs, trainer.model.get_base_model()))
            path.activation_budget = 0
        with path_selection._perturb_adapter(trainer.model):
            measurements.append(path_selection._measure_pass(trainer, trainer.batches[0]))
    expected, actual = measurements
    torch.testing.assert_close(actual.log_probabilities, expected.log_probabilities, rtol=1e-5, atol=1e-4)
    assert (actual.gradient - expected.gradient).norm() < 1e-3 * expected.gradient.norm()
