"""Convert the image to a SIF file, and run stages from it with neither root nor a daemon."""

import os
import shutil
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from repro import image
from repro.engine import ContainerEngine
from repro.launch import CHECKOUT, Launch
from turnahead.errors import BadInput
from turnahead.system import host, processes
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_NO_NETWORK = ["--net", "--network", "none"]


def find_program() -> str:
    if result := shutil.which("apptainer"):
        return result
    raise BadInput("apptainer is not on the PATH (install it, or load its module)")


def get_default_sif(target: str) -> Path:
    return CHECKOUT / f"turnahead-{target}-{image.digest_sources()}.sif"


def check_overwrite(sif: Path) -> None:
    if sif.is_file():
        with sif.open("rb") as file:
            if b"SIF_MAGIC" not in file.read(64):
                raise BadInput(f"--sif would overwrite {sif}, which is not an image")


def convert_image(engine: ContainerEngine, sif: Path) -> None:
    converter = find_program()
    engine.prepare_environment()
    built = engine.client.images.get(engine.tag)
    host.require_disk(sif.parent, 3.5 * built.attrs["Size"] / host.GIB, "the conversion")
    # Beside the result, since the conversion can fill a small /tmp (apptainer#1380).
    with tempfile.TemporaryDirectory(dir=sif.parent, prefix=".convert-") as temporary_directory:
        logger.info(f"converting {engine.tag}")
        with Path(temporary_directory, "image.tar").open("wb") as archive:
            archive.writelines(built.save(named=False))
        command = [converter, "--quiet", "build", "--disable-cache", "image.sif", "docker-archive:image.tar"]
        if subprocess.run(
            command, cwd=temporary_directory, env=os.environ | {"APPTAINER_TMPDIR": temporary_directory}, check=False
        ).returncode:
            raise BadInput("apptainer could not convert the image: see its message above")
        Path(temporary_directory, "image.sif").replace(sif)


class Apptainer:
    name = "apptainer"

    def __init__(self, target: str, sif: Path | None) -> None:
        self._program, self.sif = find_program(), (sif or get_default_sif(target)).absolute()
        if not self.sif.is_file():
            raise BadInput(f"there is no {self.sif.name} (make it with `nox -s apptainer`, or give --sif)")

    def prepare_environment(self) -> None:
        pass

    def run(self, launch: Launch) -> int:
        environment = launch.environment | {"TURNAHEAD_RUNTIME": self.name, "TURNAHEAD_IMAGE": self.sif.name}
        # --cleanenv drops CUDA_VISIBLE_DEVICES, and with it the scheduler's choice of GPUs.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(launch.gpus)
        variables = {f"APPTAINERENV_{name}": value for name, value in environment.items() if name != "HOME"}
        with processes.run_process(self.build_command(launch), variables, None, None) as process:
            return process.wait()

    def build_command(self, launch: Launch) -> list[str]:
        if awkward := [path for path in launch.mounts if set(str(path)) & set(",:")]:
            raise BadInput(f"apptainer cannot mount {awkward[0]}: use a path without a comma or a colon")
        # Another home than the user's, whose ~/.local would shadow the image's packages.
        command = [*self._build_exec_prefix(), "--home", launch.environment["HOME"]]
        if launch.gpus:
            command.append("--nv")
        if not launch.network and self._can_cut_network:
            command += _NO_NETWORK
        for path, writable in launch.mounts.items():
            command += ["--bind", f"{path}:{path}:{'rw' if writable else 'ro'}"]
        return [*command, str(self.sif), "/opt/venv/bin/turnahead", *launch.arguments]

    def _build_exec_prefix(self) -> list[str]:
        command = [self._program, "--silent", "exec", "--cleanenv", "--no-eval", "--no-mount", "cwd", "--pwd", "/"]
        if os.geteuid() == 0:
            command.append("--no-privs")
        return command

    @cached_property
    def _can_cut_network(self) -> bool:
        """Apptainer's admin guide advises sites to turn network namespaces off."""
        trial = [*self._build_exec_prefix(), *_NO_NETWORK, str(self.sif), "true"]
        if subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode == 0:
            return True
        logger.warning(
            "apptainer cannot take the network away on this host, so the stages keep it. They download nothing"
        )
        return False
