"""Take the runtime that was named, or else the first that works."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from repro.apptainer import Apptainer
from repro.engine import ContainerEngine
from repro.launch import Runtime
from repro.native import Native
from turnahead.config.machine import Machine
from turnahead.errors import BadInput
from turnahead.system.gpus import list_gpus


def get_default_target(machine: Machine | None = None) -> str:
    """A GPU profile takes the cuda image also where no GPU shows, as on a login node."""
    if machine and machine.gpu_gib is not None:
        return "cuda"
    return "cuda" if list_gpus(cpu_only=bool(machine and machine.cpu_only)) else "cpu"


def select_runtime(
    stack: ExitStack, name: str | None, target: str, base: str | None, sif: Path | None
) -> tuple[Runtime, str]:
    """Return the runtime, and the reason for selecting it."""

    def create_engine() -> Runtime:
        result = ContainerEngine(stack, target, base)
        if name == "podman" and result.name != name:
            raise BadInput("the engine that answers is not Podman (point DOCKER_HOST at Podman's socket)")
        result.check_base()
        return result

    makers: dict[str, Callable[[], Runtime]] = {
        "docker": create_engine,
        "apptainer": lambda: Apptainer(target, sif),
        "native": lambda: Native(target),
    }
    name = name or ("apptainer" if sif else None)
    if name:
        if name not in (*makers, "podman"):
            raise BadInput(f"no runtime {name!r}: the runtimes are docker, podman, apptainer and native")
        return makers.get(name, create_engine)(), "as asked"
    passed_over: list[str] = []
    for make in makers.values():
        try:
            return make(), "; ".join(passed_over) or "the first that works"
        except BadInput as error:
            passed_over.append(str(error))
    raise AssertionError("the native runtime always works")
