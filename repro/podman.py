"""Give a container GPUs on a Podman whose Docker API cannot (podman#19338), such as Ubuntu 24.04's."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from turnahead.errors import BadInput

GPUS = "nvidia.com/gpu=all"
"""The CDI device that `nvidia-ctk cdi generate` defines."""


def supports_gpu_api(version: str) -> bool:
    major, minor = version.split(".")[:2]
    return (int(major), int(minor)) >= (5, 4)


def create_with_gpus(address: str, name: str, tag: str, arguments: Sequence[str], options: Mapping[str, Any]) -> None:
    """Create the container that the docker SDK's `options` describe, through Podman's command line."""
    if not shutil.which("podman"):
        raise BadInput("before 5.4, Podman passes GPUs in only through its command line, which is not on the PATH")
    command = ["podman", "--url", address, "create", "--name", name, "--device", GPUS]
    command += ["--user", options["user"], "--network", options["network_mode"]]
    command += ["--shm-size", options["shm_size"], "--pids-limit", str(options["pids_limit"])]
    command += ["--log-driver", options["log_config"].type, f"--tty={options['tty']}"]
    for option in options["security_opt"]:
        command += ["--security-opt", option]
    for mount in options["mounts"]:
        if ":" in mount["Source"]:
            raise BadInput(f"this Podman cannot mount {mount['Source']}: use a path without a colon")
        command += ["--volume", f"{mount['Source']}:{mount['Target']}:{'ro' if mount['ReadOnly'] else 'rw'}"]
    # In a private file, since a variable may hold a key and every user can read a command line.
    with tempfile.NamedTemporaryFile("w") as variables:
        variables.writelines(f"{key}={value}\n" for key, value in options["environment"].items())
        variables.flush()
        command += ["--env-file", variables.name, tag, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BadInput(
            f"podman cannot create the container: {done.stderr.strip()}. "
            "To use GPUs, install the NVIDIA Container Toolkit and run `nvidia-ctk cdi generate`"
        )
