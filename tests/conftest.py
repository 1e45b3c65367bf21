import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

from turnahead.checks.selection import select_check
from turnahead.checks.validity import require_provenance
from turnahead.config import profiles
from turnahead.pipeline.planner import merge_statuses, read_statuses
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.execution import build_workflow

FIXTURES = Path(__file__).parent / "fixtures"
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TQDM_DISABLE="1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def run_cli(*words, module="turnahead", **options):
    command = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL, **options)


def format_set_options(values):
    return [word for key, value in values.items() for word in ("--set", f"{key}={value}")]


def define_tiny(directory, values=None):
    return RunDefinition.create(profiles.load_profile("tiny", values=values), directory)


def list_units(run, step_name):
    (step,) = build_workflow(run).select_steps([step_name])
    return [unit for stage in step.stages for unit in stage.list_units(run.context)]


def read_states(run):
    """Return `new`, `partial` or `done` for each step."""
    statuses = read_statuses(build_workflow(run).steps, run.context)
    return {name: merge_statuses(list(step.values())).state for name, step in statuses.items()}


def compute_verdict(results):
    return require_provenance(results, select_check(results)(results))


@pytest.fixture(autouse=True)
def ample_disk(monkeypatch):
    """Profiles ask for disk that tests never use, so no test may depend on this machine's free disk."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, used=0, free=2**40))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A finished run of `tiny`, shared by all workers. Do not change it: take `tiny_copy`."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root
    with FileLock(root / "tiny.lock"):
        if not (root / "tiny.out").exists():
            done = run_cli("run", "--profile", "tiny", "--out", root / "tiny")
            assert done.returncode == 0, done.stderr
            (root / "tiny.out").write_text(done.stdout + done.stderr)
    return root / "tiny"


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "run", symlinks=True)


@pytest.fixture
def planted(tiny, tmp_path):
    """A new run directory that already holds the tiny defender."""
    directory = tmp_path / "run"
    for name in ("models", "preflight"):
        shutil.copytree(tiny / name, directory / name)
    shutil.copy(tiny / ".turnahead", directory)
    return directory


@pytest.fixture
def stored(tmp_path):
    """A run directory of format 1."""
    with tarfile.open(FIXTURES / "format1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Install a mock nvidia-smi that lists these GPU models, or this many H100s."""
    from testbed.mock_host import GpuModel, write_nvidia_smi

    def install_nvidia_smi(models, **options):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        models = [GpuModel()] * models if isinstance(models, int) else models
        monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path / "bin", models, **options), prepend=os.pathsep)

    return install_nvidia_smi
