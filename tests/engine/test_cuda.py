"""The branches that only CUDA takes, on a mock device, offline and with outgoing connections blocked."""

import json
import os

import pytest
import torch
from trl.kernels import chunked_logprob

from gpucheck.checkpoints import SCALES, write_checkpoint
from testbed.random_models import GPT_OSS, SIZES, create_groups, create_job, load_adapter, save_random_model, write_job
from tests.conftest import run_cli
from tests.engine.cuda_scenarios import sample_greedily
from turnahead.config import profiles
from turnahead.engine import attention
from turnahead.engine.equivalence import check_prefix_sharing
from turnahead.engine.loading import load_model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.store import records
from turnahead.system.gpus import list_gpus
from turnahead.training import launch, recipe
from turnahead.training.job import PERFORMANCE_FILE


def run_scenario(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = run_cli(*arguments, module="tests.engine.cuda_scenarios", env=environment)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "free_gib", "weights_gib"), [("paper", 72, 39.0), ("paper", None, 12.8), ("small", None, 2.9)]
)
def test_longest_step_at_full_size_fits_the_profiles_gpu(tmp_path, name, free_gib, weights_gib):
    """72 GiB is the least at which gpt-oss-20b's experts are dequantized at loading. None is the profile's minimum."""
    free_gib = free_gib or int(profiles.load_profile(name).machine.gpu_gib)
    figures = run_scenario("train_full_size", tmp_path, name, free_gib)
    assert (figures["device"], figures["dtype"], figures["step_count"]) == ("cuda:0", "torch.bfloat16", 1)
    assert figures["path"].startswith("shared prefixes")
    assert figures["triton_launch_count"] > 0
    assert figures["weights_gib"] == pytest.approx(weights_gib, abs=0.2)
    assert weights_gib + 1 < figures["peak_gib"] < 0.9 * free_gib


def test_training_sampling_and_similarity_on_cuda_equal_those_on_the_cpu(tmp_path):
    # Gemma 2's capped attention makes it take the path without shared prefixes.
    kinds = {"gpt_oss": GPT_OSS, "gemma2": {}}
    jobs = {}
    for kind, options in kinds.items():
        model_directory = save_random_model(tmp_path / f"{kind}-model", kind, 50, **SIZES, **options)
        jobs[kind] = write_job(model_directory, tmp_path / kind, 2, create_groups(30), batch=2, learning_rate=0.02)
        (tmp_path / f"{kind}-job.json").write_text(jobs[kind].model_dump_json())
    write_checkpoint(SCALES["miniature"].encoder, tmp_path / "encoder", torch.device("cpu"))
    figures = run_scenario("run_miniatures", tmp_path)
    assert (figures["encoder_device"], figures["cudnn_in_backward"]) == ("cuda:0", [False])
    assert 0 < figures["similarity"] < 1
    for kind, job in jobs.items():
        performance = records.load_record(job.directory / PERFORMANCE_FILE)
        assert (performance["device"], performance["path"].startswith("shared")) == ("cuda", kind == "gpt_oss")
        on_cpu = job.model_copy(update={"directory": tmp_path / f"{kind}-cpu"})
        recipe.run_training(on_cpu)
        torch.testing.assert_close(load_adapter(job), load_adapter(on_cpu), rtol=0, atol=1e-4)
        assert figures["replies"][kind] == sample_greedily(job.model_directory, job.directory / "adapter")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable"),
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
    ],
)
@pytest.mark.parametrize(("owner", "function"), [(chunked_logprob, "_forward_tile"), (attention, "attend_blocks")])
def test_host_error_in_an_equivalence_check_is_raised(tmp_path, monkeypatch, error, owner, function):
    def raise_error(*_, **__):
        raise error

    job = create_job(save_random_model(tmp_path, "llama", 50, **SIZES), tmp_path, 1, machine={"cpu_only": True})
    monkeypatch.setattr(owner, function, raise_error)
    with pytest.raises(type(error), match=str(error)):
        recipe.build_trainer(job, create_groups(), ChatTokenizer(job.model_directory, job.model))


def test_rounding_that_flips_the_routing_of_a_deep_model_does_not_fail_the_check(tmp_path):
    model_directory = save_random_model(tmp_path, "gpt_oss", 50, **SIZES | {"num_hidden_layers": 24}, **GPT_OSS)
    model = load_model(model_directory, "bfloat16", cpu_only=True)
    assert 0 < check_prefix_sharing(model).distance < 0.2


def test_error_in_one_layer_fails_the_check_with_its_distance(tmp_path, monkeypatch):
    attend = attention.attend_blocks
    monkeypatch.setattr(attention, "attend_blocks", lambda layer, *rest: attend(layer, *rest) * (1 + layer.number))
    check = check_prefix_sharing(
        load_model(save_random_model(tmp_path, "llama", 50, **SIZES), "bfloat16", cpu_only=True)
    )
    assert not check
    assert check.distance == pytest.approx(1, abs=0.05)
    assert "above the tolerance of 0.2" in check.failure


@pytest.mark.skipif(torch.cuda.is_available(), reason="the mock GPUs' UUIDs would hide the real ones")
def test_multi_gpu_launch_gives_the_adapter_of_one_process(tmp_path, gpus):
    """accelerate's launcher for GPUs starts both ranks, which then find no CUDA and exchange gradients over Gloo."""
    model_directory = save_random_model(tmp_path / "model", "gpt_oss", 50, **SIZES, **GPT_OSS)
    one, two = (write_job(model_directory, tmp_path / n, 4, batch=7, machine={"pack_tokens": 120}) for n in "ab")
    recipe.run_training(one)
    gpus(2)
    steps = []
    launch.train_with_accelerate(two, list_gpus(), steps.append)
    assert steps[:4] == [1, 2, 3, 4]
    assert records.load_record(two.directory / PERFORMANCE_FILE)["process_count"] == 2
    torch.testing.assert_close(load_adapter(two), load_adapter(one), rtol=0, atol=2e-5)
    losses = [records.load_record(job.directory / "log.json")["loss"] for job in (one, two)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
