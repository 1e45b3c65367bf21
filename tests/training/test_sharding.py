"""Sharded layers on two CPU processes against one process with the whole model."""

import pytest
import torch
from transformers import LlamaConfig

from testbed.random_models import GPT_OSS, SIZES, load_adapter, save_random_model, write_job
from turnahead.engine import loading
from turnahead.store import records
from turnahead.system.gpus import list_gpus
from turnahead.training import launch, recipe
from turnahead.training.job import PERFORMANCE_FILE


class Interrupted(Exception):
    pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="the mock GPUs' UUIDs would hide the real ones")
def test_sharded_training_with_unequal_shares_resumes_and_gives_the_adapter_of_one_process(tmp_path, gpus):
    def interrupt_at_second_step(step):
        if step == 2:
            raise Interrupted

    model_directory = save_random_model(tmp_path / "model", "gpt_oss", 50, **SIZES, **GPT_OSS)
    machine = {"pack_tokens": 60, "checkpoint_steps": 1, "always_shard": True}
    whole, sharded, resumed = (write_job(model_directory, tmp_path / n, 4, batch=7, machine=machine) for n in "abc")
    recipe.run_training(whole)
    with pytest.raises(Interrupted):
        recipe.run_training(resumed, interrupt_at_second_step)
    gpus(2)
    for job, expected_steps in ((sharded, [1, 2, 3, 4]), (resumed, [2, 3, 4])):
        steps = []
        launch.train_with_accelerate(job, list_gpus(), steps.append)
        assert steps[: len(expected_steps)] == expected_steps
        assert "layers sharded over 2 ranks" in records.load_record(job.directory / PERFORMANCE_FILE)["path"]
        torch.testing.assert_close(load_adapter(job), load_adapter(whole), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("free_gib", "expected"), [(20, True), (22, False)])
def test_model_is_sharded_where_its_weights_leave_too_little_memory(tmp_path, monkeypatch, free_gib, expected):
    LlamaConfig().save_pretrained(tmp_path)  # It has 6.7 billion weights, which take 12.6 GiB.
    monkeypatch.setattr(loading, "select_device", lambda cpu_only: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib * 2**30, 0))
    assert loading.should_shard_layers(tmp_path, "bfloat16", cpu_only=False) == expected
