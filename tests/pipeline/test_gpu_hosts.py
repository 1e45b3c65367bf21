"""Each kind of GPU host gets the largest profile that fits it, or a message with the true cause."""

import json
import os
import re
import subprocess
from dataclasses import replace

import pytest

from testbed.hosts import A100_80, H100, HOSTS, L40S, RTX_4090, list_servers, load_stages
from testbed.mock_host import GpuModel
from testbed.shop import EXAMPLE
from tests.conftest import run_cli
from turnahead import harden, plan
from turnahead.api.options import select_largest_profile
from turnahead.errors import BadInput
from turnahead.models.vllm.architecture import Architecture
from turnahead.pipeline.host_requirements import check_hardware, prepare_host
from turnahead.system import host, processes, state, toolchain
from turnahead.system.gpus import list_gpus, read_inventory
from turnahead.training.launch import select_training_gpus

EXPECTED_PROFILES = dict.fromkeys(("4 RTX 4090", "1 RTX 4090", "MIG"), "small") | {"V100": "laptop"}
WEIGHTS_AND_CONTEXT_GIB = {"120b": 65 + 0.42, "20b": 13 + 0.56, "14B": 28 + 6}
SERVING_STAGES = ["trees", "attacks", "look2", "helpfulness", "refusal"]


def get_option(arguments, name, default=None):
    return arguments[arguments.index(name) + 1] if name in arguments else default


@pytest.mark.parametrize("name", HOSTS)
def test_each_host_gets_the_largest_profile_that_fits(gpus, name):
    gpus(HOSTS[name])
    profile, _ = select_largest_profile()
    assert profile == EXPECTED_PROFILES.get(name, "paper")
    check_hardware(*load_stages(profile))


@pytest.mark.parametrize("name", [name for name in HOSTS if name not in ("1 RTX 4090", "MIG", "V100")])
def test_serving_paper_fits_every_host_with_80_gb_in_all(gpus, name):
    gpus(HOSTS[name])
    check_hardware(*load_stages("paper", step_names=SERVING_STAGES))
    shares = {}
    for model, layout, index, arguments, environment in list_servers("paper"):
        rank_count, gpu = int(get_option(arguments, "--tensor-parallel-size", 1)), layout.groups[index][0]
        share = float(get_option(arguments, "--gpu-memory-utilization", 1))
        assert rank_count == len(environment["CUDA_VISIBLE_DEVICES"].split(","))
        assert share * gpu.gib >= WEIGHTS_AND_CONTEXT_GIB[model.name.rpartition("-")[2]] / rank_count + 3.9
        assert (get_option(arguments, "--moe-backend") == "triton") == (name == "B200")
        assert environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
        assert "--port" not in arguments
        colocation = next(
            models for models in layout.colocations if model.name in [layout.demands[m].name for m in models]
        )
        shares.setdefault((tuple(layout.demands), index, tuple(colocation)), {})[model.name] = share
        assert share == 1 or len(colocation) > 1 or layout.encoder_gpu in layout.groups[index]
    assert all(sum(by_model.values()) <= 1 for by_model in shares.values())


@pytest.mark.parametrize("name", ["1 H200", "2 H200", "B200"])
def test_judge_is_not_starved_on_a_large_gpu(gpus, name):
    gpus(HOSTS[name])
    for model, layout, index, arguments, _ in list_servers("paper"):
        gib = float(get_option(arguments, "--gpu-memory-utilization", 1)) * layout.groups[index][0].gib
        assert "120b" not in model.name or gib > 65 + 16


def test_training_takes_the_largest_type_of_gpu(gpus):
    gpus([L40S, L40S, H100])
    assert [gpu.index for gpu in select_training_gpus(list_gpus(), 38, batch_size=8)] == [2]


def test_preflight_says_first_that_training_does_not_fit(gpus, tmp_path):
    gpus(HOSTS["4 RTX 4090"])
    assert "for paper, training needs 38 GiB" in select_largest_profile()[1]
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    done = run_cli("run", "--profile", "paper", "--stage", "preflight", "--out", tmp_path / "run", env=environment)
    assert (done.returncode, done.stderr[:38]) == (2, "error: training needs 38 GiB free on a")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("models", "driver", "cause"),
    [
        ([], "580.95.05", "needs a GPU and none is visible"),
        (HOSTS["V100"], "580.95.05", r"V100.* has compute capability 7.0, and CUDA 13 needs 7.5"),
        (HOSTS["MIG"], "580.95.05", r"MIG 3g.40gb\) offers 36 of 38 GiB, and .* needs"),
        ([replace(H100, mig_profiles=())], "580.95.05", "is in MIG mode and has no instance"),
        ([RTX_4090] * 3, "580.95.05", "gpt-oss-120b needs 37 on each of 2 GPUs"),
        ([GpuModel("Tesla T4", 15_360, "7.5")] * 8, "580.95.05", "capability 7.5, and openai/gpt-oss-20b needs 8.0"),
        ([replace(H100, free_mib=30_000)], "580.95.05", "offers 29 of 80 GiB.*Stop other programs"),
        ([A100_80], "525.60.13", r"driver is 525.*Update it"),
        ([RTX_4090] * 4, "550.54.15", r"driver is 550.*Update it"),
    ],
)
def test_host_that_cannot_serve_paper_is_told_why(gpus, models, driver, cause):
    gpus(models, driver=driver)
    with pytest.raises(BadInput, match=cause):
        check_hardware(*load_stages("paper", step_names=SERVING_STAGES))


@pytest.mark.parametrize(("key", "cause"), [("memory_gib", "GiB of memory"), ("disk_gib", "or use another disk")])
def test_too_little_memory_or_disk_is_named(gpus, key, cause):
    gpus(1)
    with pytest.raises(BadInput, match=cause):
        check_hardware(*load_stages("paper", {f"machine.{key}": 1e9}))


def test_memory_that_another_program_holds_does_not_change_the_default_profile(gpus):
    gpus([replace(H100, free_mib=30_000)])
    assert select_largest_profile()[0] == "paper"


def test_plan_prints_the_layout_and_the_gpus_that_are_omitted(gpus, tmp_path):
    gpus([*HOSTS["4 A100 and a display"], RTX_4090])
    text = repr(plan(profile="paper", out=tmp_path))
    assert "Left out: GPU 3 (NVIDIA DGX Display) has 4.0 GiB" in text
    assert "GPUs of train: 0, 1, 2, 4; left out: GPU 5 (NVIDIA GeForce RTX 4090)." in text
    assert re.search(r"GPUs of attacks, .*gpt-oss-120b on GPU 2; left out: GPU 5 .* offers 23 of 24 GiB", text)
    gpus(HOSTS["2 L40S"])
    assert "tensor parallelism over 2 GPUs" in repr(plan(profile="paper", stage="attacks", out=tmp_path))


def test_cuda_sees_only_the_usable_gpus_during_a_run(gpus):
    gpus([*HOSTS["V100"], RTX_4090, H100])
    with state.restore_on_exit():
        prepare_host(*load_stages("laptop", step_names=["trees"]))
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-0002,GPU-0001"
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_one_mig_instance_is_used_at_its_own_size(gpus, monkeypatch):
    gpus(HOSTS["MIG"])
    inventory = read_inventory()
    assert [(gpu.uuid, gpu.gib) for gpu in inventory.usable] == [("MIG-0001", 37.5)]
    assert len(inventory.excluded) == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0000")
    assert (list_gpus()[0].gib, select_largest_profile()[0]) == (8.75, "laptop")


def test_unified_memory_is_shared_with_the_host(gpus, monkeypatch):
    gpus([GpuModel("NVIDIA GB10", "[N/A]", "12.1")])
    monkeypatch.setattr(host, "get_memory_gib", lambda: 120)
    assert select_largest_profile()[0] == "paper"
    assert all(float(get_option(each[3], "--gpu-memory-utilization")) <= 0.8 for each in list_servers("paper"))


def test_amd_gpu_is_named_as_unsupported(tmp_path, monkeypatch):
    (tmp_path / "rocm-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("pathlib.Path.exists", lambda path: False)
    assert select_largest_profile() == ("laptop", "the AMD GPU needs ROCm, and the kit supports only CUDA")


def test_gpu_that_is_present_but_unusable_is_an_error(gpus, tmp_path, monkeypatch):
    gpus(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.uuid for gpu in list_gpus()] == ["GPU-0001"]
    monkeypatch.setenv("TURNAHEAD_GPUS", "2")
    with pytest.raises(BadInput, match="2 GPUs were requested and the container has 1"):
        check_hardware(*load_stages("laptop"))
    (tmp_path / "bin" / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch\nexit 18\n")
    with pytest.raises(BadInput, match="version mismatch"):
        select_largest_profile()


@pytest.mark.parametrize(("init_status", "cause"), [(0, None), (803, "do not start on it"), (None, "not installed")])
def test_on_driver_550_a_cuda_trial_with_the_compatibility_libraries_decides(
    gpus, tmp_path, monkeypatch, init_status, cause
):
    for name, version, status in (("driver", 12_040, 0), ("compat", 13_000, init_status)):
        if status is not None:
            (tmp_path / name).mkdir()
            source = (
                f"int cuInit(int f) {{return {status};}} int cuDriverGetVersion(int *v) {{*v={version}; return 0;}}"
            )
            command = ["gcc", "-shared", "-x", "c", "-", "-o", tmp_path / name / "libcuda.so.1"]
            subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "driver"))
    monkeypatch.setattr(toolchain, "COMPAT_DIRECTORY", tmp_path / "compat")
    gpus([A100_80], driver="550.54.15")
    assert select_largest_profile()[0] == "paper"
    stages = load_stages("paper", {"machine.vllm": ["true"]}, ["trees"])
    check_hardware(*stages)  # The launcher leaves the decision to the image.
    if cause:
        with pytest.raises(BadInput, match=f"driver is 550.54.15, and CUDA 13 needs 580.*{cause}"):
            prepare_host(*stages)
    else:
        prepare_host(*stages)
        assert os.environ["LD_LIBRARY_PATH"] == f"{tmp_path}/compat:{tmp_path}/driver"


@pytest.mark.parametrize(("glibc", "cause"), [("2.36", r"pip install '.\[vllm\]'"), ("2.28", "need glibc 2.34")])
def test_all_missing_software_is_named_before_any_download(gpus, tmp_path, monkeypatch, glibc, cause):
    gpus(1)
    monkeypatch.setattr(processes, "get_search_path", lambda: str(tmp_path / "bin"))
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(BadInput, match=f"{cause}.*Triton needs a C compiler"):
        harden(model="some/model", goals=EXAMPLE / "goals.csv", out=tmp_path / "run", set={"machine.memory_gib": 0})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "context", "cache_kib", "rank_counts"),
    [
        ({}, 4096, 320, [1, 2, 4, 8]),
        ({"rope_scaling": {"type": "linear", "factor": 1.5}}, 6144, 320, [1, 2, 4, 8]),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 32}}, 4096, 320, [1, 2, 4, 8]),
        ({"layer_types": ["sliding_attention", "full_attention"] * 40}, 4096, 160, [1, 2, 4, 8]),
        ({"text_config": {"num_attention_heads": 40, "num_key_value_heads": 10, "head_dim": 64}}, 4096, 200, [1, 2]),
        ({"max_position_embeddings": 131_072}, 8192, 320, [1, 2, 4, 8]),
    ],
)
def test_models_config_gives_its_context_cache_and_rank_counts(tmp_path, changes, context, cache_kib, rank_counts):
    config = {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8}
    config |= {"max_position_embeddings": 4096, "torch_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**31)
    architecture = Architecture.from_directory(tmp_path, "auto")
    assert (architecture.clamp_context(8192), architecture.cache_kib, architecture.weights_gib) == (
        context,
        cache_kib,
        1,
    )
    assert [count for count in (1, 2, 4, 8) if architecture.supports_ranks(count)] == rank_counts
