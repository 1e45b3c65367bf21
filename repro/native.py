"""Run each stage as a process of this Python, with the same pinned packages as the images."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from repro.installer import get_uv_environment
from repro.launch import CHECKOUT, Launch
from turnahead.errors import BadInput
from turnahead.system import processes, toolchain
from turnahead.system.gpus import Gpu
from turnahead.system.log import get_logger

logger = get_logger(__name__)


class Native:
    name = "native"

    def __init__(self, target: str) -> None:
        self._target = target

    def check_toolchain(self, gpus: Sequence[Gpu]) -> None:
        """Check what an image would have brought, before the packages and the models are downloaded."""
        if gpus:
            toolchain.raise_problems(toolchain.check_compiler())
            toolchain.enable_cuda_13(gpus)

    def prepare_environment(self) -> None:
        has_vllm = shutil.which("vllm", path=processes.get_search_path()) is not None
        if all(map(find_spec, ["torch", "trl", "lm_eval"])) and (has_vllm or self._target == "cpu"):
            return
        if self._target == "cuda":
            toolchain.raise_problems(toolchain.check_glibc())
        if sys.prefix == sys.base_prefix:
            raise BadInput("the pinned packages are installed only into a virtual environment: use `nox -s reproduce`")
        logger.info(f"installing containers/{self._target}.txt; the first time takes some minutes")
        requirements = CHECKOUT / "containers" / f"{self._target}.txt"
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--requirements", str(requirements)]
        if subprocess.run(command, env=os.environ | get_uv_environment(), check=False).returncode:
            raise BadInput("the pinned packages could not be installed: see uv's message above")

    def run(self, launch: Launch) -> int:
        environment = {name: value for name, value in launch.environment.items() if name not in ("HOME", "USER")}
        with processes.run_process(
            [sys.executable, "-m", "turnahead", *launch.arguments], environment, None, None
        ) as process:
            return process.wait()
