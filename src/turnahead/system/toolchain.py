"""Check the software that CUDA needs beside the GPU: the driver, a C compiler, glibc, PyTorch's build and vLLM."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from turnahead.errors import BadInput
from turnahead.system import processes
from turnahead.system.gpus import USE_CPU, Gpu

MIN_DRIVER = 580
"""The first release with CUDA 13."""
MIN_COMPAT_DRIVER = 535
"""The first release that runs CUDA 13 through NVIDIA's forward-compatibility libraries."""
MIN_GLIBC = (2, 34)
"""llguidance, which vLLM needs, has no wheel for an older one."""
COMPAT_DIRECTORY = Path("/usr/local/cuda/compat")
_CUDA_TRIAL = """
import ctypes, sys
cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
sys.exit(cuda.cuInit(0) or cuda.cuDriverGetVersion(ctypes.byref(version)) or version.value < 13000)
"""


def check_driver_release(gpus: Sequence[Gpu]) -> None:
    """Refuse a driver on which no image can run CUDA 13. Forward compatibility excludes GeForce GPUs."""
    for gpu in gpus:
        if _get_driver_release(gpu) < (MIN_DRIVER if "GeForce" in gpu.name else MIN_COMPAT_DRIVER):
            raise BadInput(f"{_describe_old_driver(gpu)}. Update it, or {USE_CPU}")


def enable_cuda_13(gpus: Sequence[Gpu]) -> None:
    """On an older driver, load the forward-compatibility libraries for this process and its children, or raise."""
    # The NVIDIA Container Toolkit may already have put them on the library path.
    if not gpus or _get_driver_release(gpus[0]) >= MIN_DRIVER or _can_start_cuda_13({}):
        return
    library_path = os.pathsep.join(filter(None, [str(COMPAT_DIRECTORY), os.environ.get("LD_LIBRARY_PATH")]))
    if not _can_start_cuda_13({"LD_LIBRARY_PATH": library_path}):
        cause = "do not start on it" if COMPAT_DIRECTORY.is_dir() else "are not installed"
        raise BadInput(
            f"{_describe_old_driver(gpus[0])}, or the forward-compatibility libraries in {COMPAT_DIRECTORY}, which "
            f"{cause}. Update the driver, use the cuda image, install NVIDIA's cuda-compat-13-0, or {USE_CPU}"
        )
    os.environ["LD_LIBRARY_PATH"] = library_path
    # The dynamic linker read LD_LIBRARY_PATH when this process started, but it reuses a library that is loaded.
    for pattern in ("libcuda.so.1", "libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"):
        for library in COMPAT_DIRECTORY.glob(pattern):
            ctypes.CDLL(str(library))


def check_compiler() -> list[str]:
    """Return what Triton lacks to build its launcher, which training and vLLM both need on a GPU."""
    problems = []
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(name, path=processes.get_search_path()) for name in names):
        problems.append(f"Triton needs a C compiler, and there is no {' or '.join(names)}: install one, or set CC")
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        problems.append(f"Triton needs {header}: install this Python's development package")
    return problems


def check_glibc() -> list[str]:
    library, version = platform.libc_ver()
    if library == "glibc" and tuple(map(int, version.split(".")[:2])) < MIN_GLIBC:
        return [
            "vLLM's packages need glibc {}.{}, and this host has {}: use the cuda image".format(*MIN_GLIBC, version)
        ]
    return []


def check_vllm(program: str) -> list[str]:
    if shutil.which(program, path=processes.get_search_path()):
        return []
    return check_glibc() or [f"{program} is not installed: run `pip install '.[vllm]'` in a clone of turnahead"]


def check_torch_build() -> list[str]:
    version = metadata.version("torch")
    if version.partition("+")[2].startswith(("cpu", "rocm")):
        return [f"PyTorch {version} is not built for CUDA: install a CUDA build, or {USE_CPU}"]
    return []


def raise_problems(problems: Sequence[str]) -> None:
    if problems:
        raise BadInput(f"this host cannot use its GPUs yet. {'. '.join(problems)}")


def _get_driver_release(gpu: Gpu) -> int:
    return int(gpu.driver.partition(".")[0])


def _describe_old_driver(gpu: Gpu) -> str:
    return f"the NVIDIA driver is {gpu.driver}, and CUDA 13 needs {MIN_DRIVER} or newer"


def _can_start_cuda_13(environment: dict[str, str]) -> bool:
    trial = [sys.executable, "-I", "-c", _CUDA_TRIAL]
    return subprocess.run(trial, env=os.environ | environment, capture_output=True, check=False).returncode == 0
