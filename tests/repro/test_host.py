"""What a real host does otherwise than the one that the tests run on."""

import json
import os
import sys

import pytest

from repro import image, podman
from repro.apptainer import Apptainer
from repro.installer import get_uv_environment
from repro.launch import CHECKOUT, create_launch
from tests.conftest import define_tiny, run_cli
from turnahead.config import profiles
from turnahead.models.vllm import command
from turnahead.models.vllm.architecture import Architecture
from turnahead.models.vllm.placement import Allocation
from turnahead.system import host, processes
from turnahead.system.gpus import Gpu

HEALTHY_START = (
    "INFO Free memory on device (78.6/79.2 GiB) on startup. Desired GPU memory utilization is (0.95, 75 GiB)."
)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("ValueError: Free memory on device cuda:0 (9/79 GiB) on startup is less than desired", "too little free"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "too little free"),
        ("ValueError: No available memory for the cache blocks.", "too little free"),
        ("OSError: [Errno 98] Address already in use", "its port is taken"),
        ("AssertionError: words of a prompt", "AssertionError; see"),
        ("WARNING This can cause errors like `OSError: [Errno 24]`.\nERROR KeyError: 'a'", "KeyError; see"),
        ("Killed", "see the end of"),
    ],
)
def test_crash_diagnosis_ignores_startup_warnings(tmp_path, error, cause):
    (tmp_path / "log").write_text(f"{HEALTHY_START}\n{error}\n")
    assert cause in processes.diagnose_log(tmp_path / "log")
    assert "words of a prompt" not in processes.diagnose_log(tmp_path / "log")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job_7/step_0\n", {"slurm/job_7/memory.max": "2048", "slurm/job_7/step_0/memory.max": "max"}),
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n", {"memory/slurm/job_7/memory.limit_in_bytes": "2048"}),
        ("0::/\n", {"memory.max": "2048"}),
    ],
)
def test_memory_limit_is_read_from_the_cgroup(tmp_path, membership, files):
    texts = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.read_cgroup_limits(tmp_path) == [2048]


def test_only_the_trained_layers_get_lora(tmp_path):
    for name, rank, targets in (("a", 8, ["q_proj", "v_proj"]), ("b", 24, ["2.self_attn.o_proj"])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(json.dumps({"r": rank, "target_modules": targets}))
    paper, lora = profiles.load_profile("paper"), command.Lora.from_adapters([tmp_path / "a", tmp_path / "b"])
    allocation = Allocation([Gpu(0, "GPU-0", "H100", 80, 80, "580", (9, 0))], 0.2, 0.9)
    defender = paper.experiment.models.defender
    words = command.build_arguments(tmp_path, defender, Architecture(), allocation, 8000, lora, paper.machine)
    assert " ".join(words).endswith("--max-lora-rank 32 --lora-target-modules o_proj q_proj qkv_proj v_proj")


def write_program(directory, name, text):
    (directory / name).write_text(f"#!/bin/sh\n{text}\n")
    (directory / name).chmod(0o755)


def test_login_node_prepares_and_plans_a_gpu_profile(planted, tmp_path):
    write_program(tmp_path, "nvidia-smi", "echo NVIDIA-SMI has failed; exit 9")
    write_program(tmp_path, "vllm", "exit 1")
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PATH"] = f"{tmp_path}{os.pathsep}{environment['PATH']}"
    words = ["--profile", "tiny", "--out", planted, "--set", "machine.gpu_gib=75", "--set", "machine.cpu_only=false"]
    launcher = ["reproduce", *words, "--runtime", "native"]
    done = run_cli(*launcher, "--stage", "prepare", module="repro", cwd=CHECKOUT, env=environment)
    assert done.returncode == 0, done.stderr
    assert run_cli("plan", *words, env=environment).returncode == 0
    assert run_cli(*launcher, "--stage", "trees", module="repro", cwd=CHECKOUT, env=environment).returncode == 2


def test_program_beside_python_is_found_without_activation(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with processes.run_process([os.path.basename(sys.executable), "-c", ""], {}, None, None) as process:  # noqa: PTH119
        assert process.wait() == 0


@pytest.mark.parametrize("namespaces", [True, False])
def test_apptainer_runs_without_network_namespaces(tmp_path, monkeypatch, capsys, namespaces):
    refusal = "" if namespaces else 'case " $* " in *" --net "*) exit 255;; esac\n'
    write_program(tmp_path, "apptainer", f'{refusal}echo "$*" >> {tmp_path}/calls')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "image.sif").touch()
    runtime = Apptainer("cpu", tmp_path / "image.sif")
    for stage in ("prepare", "trees", "pairs"):
        assert runtime.run(create_launch(define_tiny(tmp_path / "run"), [stage])) == 0
    stages = [call for call in (tmp_path / "calls").read_text().splitlines() if "--stage" in call]
    assert ["--net --network none" in call for call in stages] == [False, namespaces, namespaces]
    assert all(f"--bind {tmp_path}/run:{tmp_path}/run:rw" in call and "--cleanenv" in call for call in stages)
    assert capsys.readouterr().err.count("cannot take the network away") == (0 if namespaces else 1)


def test_podmans_api_takes_gpus_from_5_4():
    assert [podman.supports_gpu_api(v) for v in ("4.9.3", "5.3.2", "5.4.0", "5.10.1", "6.0.0-dev")] == [0, 0, 1, 1, 1]


def test_one_build_stage_serves_both_targets_and_gets_the_proxy(monkeypatch):
    assert (CHECKOUT / "Dockerfile").read_text().count("\nFROM ") == 1
    monkeypatch.setenv("https_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", "mirror.example")
    monkeypatch.delenv("NO_PROXY", raising=False)
    arguments = image.build_arguments("cuda", None)
    assert (arguments["TARGET"], arguments["https_proxy"]) == ("cuda", "http://proxy.example:3128")
    assert "@sha256:" in arguments["BASE"]
    assert arguments["no_proxy"] == arguments["NO_PROXY"] == "mirror.example,127.0.0.1"


def test_uv_gets_the_indexes_of_pip_and_keeps_the_users_own_variables(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = http://mirror.invalid/simple\nfind-links = /a\ncert = /a.pem\n"
        "[install]\nextra-index-url =\n    http://one.invalid\n    http://two.invalid\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", "/b /c")
    monkeypatch.setenv("SSL_CERT_FILE", "/b.pem")
    assert get_uv_environment() == {
        "UV_INDEX_URL": "http://mirror.invalid/simple",
        "UV_EXTRA_INDEX_URL": "http://one.invalid http://two.invalid",
        "UV_FIND_LINKS": "/b,/c",
        "UV_INDEX_STRATEGY": "unsafe-best-match",
    }
