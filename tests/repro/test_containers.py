"""The real Dockerfile on a real engine, through the docker SDK."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from repro import podman
from repro.engine import ContainerEngine
from repro.launch import CHECKOUT, create_launch
from tests.conftest import define_tiny, run_cli
from turnahead.errors import BadInput


@pytest.fixture(scope="module")
def engine():
    with ExitStack() as stack:
        try:
            result = ContainerEngine(stack, "cpu", os.environ.get("TURNAHEAD_BASE"))
            result.check_base()
        except BadInput as error:
            pytest.skip(str(error))
        result.prepare_environment()
        yield result


def list_kit_containers(engine):
    return [each for each in engine.client.api.containers(all=True) if "turnahead-" in str(each["Names"])]


def test_tiny_runs_stage_by_stage_and_passes_its_check(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    out = tmp_path / "a run; $(with odd) name"
    done = run_cli("reproduce", "--profile", "tiny", "--out", out, module="repro", cwd=CHECKOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert lines[0] == lines[-2] == f"Profile tiny: as asked. Runtime {engine.name}: the first that works."
    assert lines[-1].endswith("The stand-in passed. The paper was not tested.")
    manifest = json.loads((out / "results.json").read_text())["manifest"]
    assert (manifest["runtime"], manifest["image"]) == (engine.name, engine.client.images.get(engine.tag).id)
    assert {path.stat().st_uid for path in out.rglob("*")} == {os.getuid()}
    assert "hf_not" not in done.stdout + done.stderr
    assert not [path for path in out.rglob("*") if path.is_file() and b"hf_not" in path.read_bytes()]
    assert not list_kit_containers(engine)


def test_only_prepare_has_the_network_and_the_token(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    script = ["-c", "cat /proc/net/dev | tail -n +3 | cut -d: -f1; id -u; echo token=$HF_TOKEN; ls /opt/turnahead"]
    launch = create_launch(define_tiny(tmp_path), ["trees"])
    container = engine.client.containers.create(
        engine.tag, script, entrypoint="sh", **engine.build_container_options(launch) | {"tty": False}
    )
    try:
        container.start()
        container.wait()
        words = container.logs().decode().split()
    finally:
        container.remove(force=True)
    assert not [word for word in words if word.startswith(("eth", "en"))]
    assert "token=" in words
    assert not {"runs", "tests"} & set(words)
    prepare = create_launch(define_tiny(tmp_path), ["prepare"])
    assert (prepare.network, prepare.environment["HF_TOKEN"]) == (True, "hf_not_a_real_token")
    assert create_launch(
        define_tiny(tmp_path, {"machine.endpoints.judge.url": "http://127.0.0.1:1"}), ["trees"]
    ).network


def test_podman_passes_a_cdi_device_in_and_lifts_its_limit_on_threads(engine, tmp_path, monkeypatch):
    """A made-up device stands in for the GPUs: all that it brings is one variable."""
    specifications = Path("/var/run/cdi")
    if engine.name != "podman" or os.geteuid() != 0:
        pytest.skip("defining a CDI device takes Podman and root")
    device = {"name": "all", "containerEdits": {"env": ["DEVICE=passed"]}}
    specifications.mkdir(exist_ok=True)
    monkeypatch.setattr(podman, "GPUS", "turnahead.test/gpu=all")
    launch = replace(create_launch(define_tiny(tmp_path / "a run, $(odd)"), ["trees"]), gpus=["GPU-1"])
    with tempfile.NamedTemporaryFile("w", dir=specifications, suffix=".json") as file:
        json.dump({"cdiVersion": "0.5.0", "kind": "turnahead.test/gpu", "devices": [device]}, file)
        file.flush()
        container = engine.create_container("turnahead-device", replace(launch, arguments=["--version"]))
        try:
            container.start()
            assert container.wait()["StatusCode"] == 0
            container.reload()
        finally:
            container.remove(force=True)
    assert {"DEVICE=passed", "TURNAHEAD_GPUS=1", "CUDA_VISIBLE_DEVICES=GPU-1"} < set(container.attrs["Config"]["Env"])
    assert container.attrs["HostConfig"]["PidsLimit"] <= 0
    assert container.attrs["HostConfig"]["NetworkMode"] == "none"
    assert str(tmp_path / "a run, $(odd)") in {mount["Source"] for mount in container.attrs["Mounts"]}


def test_stages_status_is_passed_on(engine, tmp_path):
    done = run_cli(
        "reproduce",
        "--profile",
        "tiny",
        "--out",
        tmp_path,
        "--stage",
        "attacks",
        "--shard",
        "1/2",
        module="repro",
        cwd=CHECKOUT,
    )
    assert done.returncode == 2
    assert "run the prepare stage first" in done.stdout


def test_ctrl_c_leaves_no_container(engine, tmp_path):
    command = [sys.executable, "-m", "repro", "reproduce", "--profile", "tiny", "--out", str(tmp_path)]
    process = subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL, start_new_session=True)
    while not (tmp_path / ".lock").exists() and process.poll() is None:
        time.sleep(0.1)
    assert list_kit_containers(engine)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(900) == 4
    assert not list_kit_containers(engine)


@pytest.mark.parametrize(
    ("runtime", "installed", "cause"),
    [
        ("docker", False, "error: no Docker or Podman engine answers"),
        ("apptainer", False, "error: apptainer is not on the PATH"),
        ("apptainer", True, "error: there is no none.sif"),
    ],
)
def test_named_runtime_is_never_swapped(runtime, installed, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("PATH", str(tmp_path))
    if installed:
        (tmp_path / "apptainer").touch(0o755)
    words = ["--profile", "tiny", "--out", tmp_path / "run", "--runtime", runtime, "--sif", tmp_path / "none.sif"]
    done = run_cli("reproduce", *words, module="repro", cwd=CHECKOUT)
    assert (done.returncode, done.stderr[: len(cause)]) == (2, cause)
    assert not (tmp_path / "run").exists()
