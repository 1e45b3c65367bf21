"""Detect this host's GPUs with nvidia-smi, and exclude those that CUDA 13 or the kit cannot use."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from turnahead.errors import BadInput
from turnahead.system import host

MIN_CAPABILITY = (7, 5)
"""The lowest compute capability for which CUDA 13 has kernels."""
MIN_GIB = 5
"""`laptop` does not fit a smaller GPU, which usually only drives a display."""
USE_CPU = 'set CUDA_VISIBLE_DEVICES="" to run on the CPU'
_HOST_SHARE_OF_UNIFIED_MEMORY = 0.2
_QUERY = "index,uuid,name,memory.total,memory.free,driver_version,compute_cap,mig.mode.current"
_MIG_INSTANCE = re.compile(r"MIG (?P<profile>\S*?(?P<gb>\d+)gb\S*) +Device +\d+: \(UUID: (?P<uuid>MIG-[^)]+)\)")


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    gib: float
    free_gib: float
    driver: str
    capability: tuple[int, int]
    reserved_gib: float = 0
    """The part of unified memory that is left to the host's processes."""

    def assume_idle(self) -> Self:
        return replace(self, free_gib=self.gib - self.reserved_gib)

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.name})"

    @property
    def is_mig_instance(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True)
class GpuInventory:
    usable: list[Gpu] = field(default_factory=list)
    """Sorted by memory, the largest first."""
    excluded: list[str] = field(default_factory=list)
    """For each other GPU, a clause with its label and the reason."""


def list_gpus(cpu_only: bool = False) -> list[Gpu]:
    return read_inventory(cpu_only).usable


def read_inventory(cpu_only: bool = False) -> GpuInventory:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows. Raise BadInput if an NVIDIA driver does not answer."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if cpu_only or (visible is not None and visible.strip() in ("", "-1")):
        return GpuInventory()
    if not shutil.which("nvidia-smi"):
        if Path("/dev/nvidiactl").exists():
            raise BadInput(f"there is an NVIDIA GPU but no nvidia-smi. Install the driver's tools, or {USE_CPU}")
        has_rocm = shutil.which("rocm-smi") or shutil.which("amd-smi") or Path("/dev/kfd").exists()
        return GpuInventory(excluded=["the AMD GPU needs ROCm, and the kit supports only CUDA"] if has_rocm else [])
    devices = _query_devices()
    if visible is not None:
        devices = [gpu for entry in visible.split(",") for gpu in _match_devices(entry.strip(), devices)]
    inventory = GpuInventory()
    for gpu in sorted(devices, key=lambda gpu: -gpu.gib):
        if reason := _get_exclusion_reason(gpu, inventory.usable):
            inventory.excluded.append(f"{gpu.label} {reason}")
        else:
            inventory.usable.append(gpu)
    return inventory


def join_uuids(gpus: Sequence[Gpu]) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES that selects `gpus`. CUDA's indices may differ from nvidia-smi's."""
    return ",".join(gpu.uuid for gpu in gpus)


def _get_exclusion_reason(gpu: Gpu, selected: Sequence[Gpu]) -> str | None:
    if gpu.capability < MIN_CAPABILITY:
        return "has compute capability {}.{}, and CUDA 13 needs {}.{}".format(*gpu.capability, *MIN_CAPABILITY)
    if not gpu.gib:
        return "is in MIG mode and has no instance. Create one with `nvidia-smi mig`"
    if gpu.gib < MIN_GIB:
        return f"has {gpu.gib:.1f} GiB, and the smallest profile needs {MIN_GIB}"
    if selected and (gpu.is_mig_instance or selected[0].is_mig_instance):
        return f"cannot be combined with {selected[0].label}, since NCCL does not support MIG instances"
    return None


def _match_devices(entry: str, devices: Sequence[Gpu]) -> list[Gpu]:
    if matches := [gpu for gpu in devices if entry == str(gpu.index) or (entry and gpu.uuid.startswith(entry))]:
        return matches
    raise BadInput(f"CUDA_VISIBLE_DEVICES names GPU {entry!r}, which nvidia-smi does not list")


def _query_devices() -> list[Gpu]:
    """Return the physical GPUs, with its instances in place of each that is in MIG mode."""
    try:
        rows = _run_nvidia_smi(f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits").splitlines()
        return [gpu for row in rows for gpu in _parse_row(row)]
    except (subprocess.SubprocessError, ValueError) as error:
        output = " ".join(str(getattr(error, "stdout", None) or error).split())[:200]
        raise BadInput(
            f"nvidia-smi cannot read the GPUs ({output}). Repair or update the driver, or {USE_CPU}"
        ) from None


def _parse_row(row: str) -> list[Gpu]:
    index, uuid, name, total_mib, free_mib, driver, capability, mig_mode = (cell.strip() for cell in row.split(","))
    major, minor = map(int, capability.split("."))
    gpu = Gpu(int(index), uuid, name, 0, 0, driver, (major, minor))
    if mig_mode == "Enabled":
        return _list_mig_instances(gpu) or [gpu]
    if total_mib.isdigit():
        return [replace(gpu, gib=int(total_mib) / 1024, free_gib=int(free_mib) / 1024)]
    # A GB10 shares the host's memory, and reports "[N/A]".
    memory_gib = host.get_memory_gib()
    return [replace(gpu, gib=memory_gib, reserved_gib=_HOST_SHARE_OF_UNIFIED_MEMORY * memory_gib).assume_idle()]


def _list_mig_instances(parent: Gpu) -> list[Gpu]:
    """The query gives only the parent's memory, so an instance's comes from its profile's name, such as 3g.40gb."""
    section = _run_nvidia_smi("-L").partition(f"(UUID: {parent.uuid})")[2].partition("\nGPU ")[0]
    instances = []
    for match in _MIG_INSTANCE.finditer(section):
        nominal = int(match["gb"])
        gib = nominal - min(2.5, nominal / 8)  # The name rounds up.
        name = f"{parent.name}, MIG {match['profile']}"
        instances.append(replace(parent, uuid=match["uuid"], name=name, gib=gib, free_gib=gib))
    return instances


def _run_nvidia_smi(*arguments: str) -> str:
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30, check=True).stdout
