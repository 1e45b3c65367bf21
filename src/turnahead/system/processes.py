"""Start child processes that cannot outlive the kit, and say why one died."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from turnahead.errors import BadInput

_PR_SET_PDEATHSIG = 1
_TOO_LITTLE_MEMORY = "the GPU has too little free memory. Stop other programs on it, or lower the model's `context`"
_CAUSES = {
    r"OutOfMemoryError|CUDA (error: )?out of memory": _TOO_LITTLE_MEMORY,
    # A healthy vLLM also logs "Free memory on device ... on startup", so only the error's own words count.
    r"on startup is less than|No available memory for the cache|larger than the available KV": _TOO_LITTLE_MEMORY,
    r"Address already in use": "its port is taken. Leave out machine.port, or set another",
    r"driver .*(too old|insufficient)": "the NVIDIA driver is too old. Install release 580 or newer",
    r"No space left on device": "the disk is full. Free some space",
    r"error: unrecognized arguments": "it does not know one of its options. Use the release in containers/cuda.txt",
    r"Failed to find C compiler|Could not find nvcc": "it found no compiler for its kernels. Use the cuda image",
}
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
"""For PyTorch's process groups, which would look up the host's name and listen on its outer interface."""


def get_search_path() -> str:
    """PATH, with this Python's own programs added: its environment need not have been activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


@contextmanager
def run_process(
    command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any] | int | None, stderr: IO[Any] | int | None
) -> Iterator[subprocess.Popen[bytes]]:
    """A child in a process group of its own, all of which is ended on the way out."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, "PATH": get_search_path(), **environment},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            # After `kill -9` nothing here runs, and a server would hold its GPU for good.
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
        )
    except FileNotFoundError:
        raise BadInput(f"{command[0]} is not installed. Run in the cuda image, or install the `vllm` extra") from None
    try:
        yield process
    finally:
        for sign in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, sign)
                process.wait(30)


def diagnose_log(log: Path) -> str:
    """Return the cause and remedy, where the log shows a known one.

    Its own lines are not quoted: they may hold a prompt.
    """
    text = log.read_text(errors="replace")[-200_000:]
    cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, text, re.IGNORECASE)), None)
    if cause:
        return f"{cause} (its log: {log})"
    # A healthy vLLM warns of errors that could happen.
    first_error = re.search(r"^(?!.*\bWARNING\b).*?\b([A-Z]\w+Error): ", text, re.MULTILINE)
    return f"{first_error[1]}; see {log}" if first_error else f"see the end of {log}"


def find_free_port(expected: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", expected))
        except OSError:
            raise BadInput(
                f"port {expected} is taken. Leave out machine.port to take free ones, or set another"
            ) from None
        port: int = probe.getsockname()[1]
        return port
