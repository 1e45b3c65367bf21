"""Run each stage in its own container, on Docker or Podman, through the docker SDK."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import DeviceRequest, LogConfig, Mount
from requests import RequestException

from repro import image, podman
from repro.launch import Launch
from turnahead.errors import BadInput, StageFailed
from turnahead.system import processes

_TIMEOUT = 3600
"""Of one request: committing or exporting an image of many GiB is silent for minutes."""


def connect_engine(stack: ExitStack) -> tuple[Any, str]:
    """Return a client of the configured engine, and its address.

    Where only Podman is installed, its service is started.
    """
    with suppress(DockerException, RequestException):
        return _ping_client(docker.from_env(timeout=10)), os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not os.environ.get("DOCKER_HOST") and shutil.which("podman"):
        address = f"unix://{stack.enter_context(tempfile.TemporaryDirectory())}/podman.sock"
        command = ["podman", "system", "service", "--time", "0", address]
        service = stack.enter_context(processes.run_process(command, {}, subprocess.DEVNULL, subprocess.DEVNULL))
        deadline = time.monotonic() + 10
        while service.poll() is None and time.monotonic() < deadline:
            with suppress(DockerException, RequestException):
                return _ping_client(docker.DockerClient(base_url=address, timeout=10)), address
            time.sleep(0.1)
    raise BadInput("no Docker or Podman engine answers (start one, or set DOCKER_HOST)")


def _ping_client(client: Any) -> Any:
    client.ping()
    client.api.timeout = _TIMEOUT
    return client


class ContainerEngine:
    def __init__(self, stack: ExitStack, target: str, base: str | None) -> None:
        self.client, self._address = connect_engine(stack)
        self._target, self._base = target, base
        self.name = "podman" if "podman" in str(self.client.version()).lower() else "docker"
        self.tag = image.get_image_tag(target, base)

    def has_image(self, name: str) -> bool:
        try:
            return bool(self.client.images.get(name))
        except ImageNotFound:
            return False

    def check_base(self) -> None:
        """An engine that cannot get the base image is of no use."""
        base = self._base or image.BASES["cpu"]  # The cuda base is too large for a trial.
        if not (self.has_image(self.tag) or self.has_image(base)):
            try:
                self.client.images.pull(base)
            except DockerException, RequestException:
                raise BadInput(f"{self.name} cannot pull {base} (give --base an image that it has)") from None

    def prepare_environment(self) -> None:
        if not self.has_image(self.tag):
            try:
                image.build_image(self.client, self._target, self._base)
            except APIError as error:
                raise BadInput(f"{self.name} cannot build the image: {error.explanation}") from None

    def run(self, launch: Launch) -> int:
        name = f"turnahead-{uuid.uuid4().hex[:12]}"
        try:
            container = self.create_container(name, launch)
            container.start()
            for chunk in container.logs(stream=True, follow=True):
                sys.stdout.buffer.write(chunk)
                sys.stdout.flush()
            return int(container.wait()["StatusCode"])
        except APIError as error:
            remedy = " To use GPUs, install the NVIDIA Container Toolkit." if launch.gpus else ""
            raise BadInput(f"{self.name} cannot start the container: {error.explanation}.{remedy}") from None
        except RequestException:
            raise StageFailed(f"the connection to {self.name} was lost. The same command continues") from None
        finally:
            with suppress(NotFound, RequestException):
                self.client.api.stop(name, timeout=40)
            with suppress(NotFound, RequestException):
                self.client.api.remove_container(name, force=True)

    def create_container(self, name: str, launch: Launch) -> Any:
        options = self.build_container_options(launch)
        if launch.gpus and self.name == "podman" and not podman.supports_gpu_api(self.client.version()["Version"]):
            podman.create_with_gpus(self._address, name, self.tag, launch.arguments, options)
            return self.client.containers.get(name)
        return self.client.containers.create(self.tag, launch.arguments, name=name, **options)

    def build_container_options(self, launch: Launch) -> dict[str, Any]:
        identity = {"TURNAHEAD_RUNTIME": self.name, "TURNAHEAD_IMAGE": self.client.images.get(self.tag).id}
        # Under a rootless engine the container's root is the host's user already.
        rootless = "rootless" in str(self.client.info().get("SecurityOptions"))
        options = {
            "user": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
            "environment": launch.environment | identity,
            "mounts": [Mount(str(path), str(path), "bind", not writable) for path, writable in launch.mounts.items()],
            "network_mode": "host" if launch.network else "none",
            "shm_size": "16g" if launch.gpus else "1g",
            "pids_limit": -1,  # Podman's default of 2,048 counts threads, and a few servers have more.
            "tty": sys.stdout.isatty(),
            "log_config": LogConfig(type="json-file"),
            "security_opt": ["label=disable"],  # Or SELinux would deny the mounts.
        }
        if launch.gpus and self.name == "podman":
            options["device_requests"] = [DeviceRequest(driver="cdi", device_ids=[podman.GPUS])]
            options["environment"] |= {"CUDA_VISIBLE_DEVICES": ",".join(launch.gpus)}
        elif launch.gpus:
            options["device_requests"] = [DeviceRequest(device_ids=launch.gpus, capabilities=[["gpu"]])]
        if launch.gpus:
            options["environment"] |= {"TURNAHEAD_GPUS": str(len(launch.gpus))}
        return options
