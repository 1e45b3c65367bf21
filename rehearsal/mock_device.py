"""A CDI device in place of NVIDIA's, so that Podman gives a container the mock nvidia-smi and the host's CPU vLLM."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from repro import podman
from testbed.mock_host import CPU_VLLM
from turnahead.errors import BadInput
from turnahead.system import processes

_SPECIFICATIONS = Path("/var/run/cdi")


@contextmanager
def define_mock_device(nvidia_smi: Path) -> Iterator[None]:
    """The interpreter of that vLLM's environment must be in the base image, as .ci/base-image has it."""
    if os.geteuid() != 0:
        raise BadInput("without a GPU, a rehearsal in a container needs Podman and root, to define a mock CDI device")
    vllm = Path(shutil.which("vllm", path=processes.get_search_path())).resolve()
    paths = {nvidia_smi: "/usr/bin/nvidia-smi", vllm.parents[1]: str(vllm.parents[1]), vllm: "/opt/venv/bin/vllm"}
    paths |= {
        library: str(library) for library in Path("/usr/lib").glob("*/libnuma.so.1")
    }  # Only a CPU build needs it.
    edits = {
        "env": [f"{name}={value}" for name, value in CPU_VLLM.items()],
        "mounts": [
            {"hostPath": str(source), "containerPath": target, "options": ["ro", "bind"]}
            for source, target in paths.items()
        ],
    }
    kind, _, name = podman.GPUS.partition("=")
    _SPECIFICATIONS.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=_SPECIFICATIONS, suffix=".json") as file:
        json.dump({"cdiVersion": "0.5.0", "kind": kind, "devices": [{"name": name, "containerEdits": edits}]}, file)
        file.flush()
        yield
