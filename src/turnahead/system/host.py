"""This machine's memory, disk and model cache."""

import os
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from turnahead.errors import BadInput

GIB = 2**30


def require_disk(directory: Path, gib: float, purpose: str) -> None:
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free / GIB
    if free < gib:
        raise BadInput(
            f"{directory} has {free:.1f} GiB free, and {purpose} needs {gib:.1f}. Free some, or use another disk"
        )


def get_memory_gib() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB


def require_memory(gib: float) -> None:
    total = min([get_memory_gib(), *(limit / GIB for limit in read_cgroup_limits())])
    if total < gib:
        raise BadInput(
            f"this machine or job has {total:.1f} GiB of memory, and the profile needs {gib:g}. "
            "Ask for more, or take a smaller profile"
        )


def read_cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limits of this process's own cgroup and of those above it, where a scheduler sets a job's."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return []
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        cgroup = Path(group.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # A level may have no such file, or "max" in it.
                limits.append(int((mount / directory / name).read_text()))
    return limits


def get_cache_directory() -> Path:
    """Hugging Face's cache directory, which also holds the kit's own downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    return Path(os.environ.get("HF_HOME") or default).expanduser().absolute()


def get_hub_cache_directory() -> Path:
    provided = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(provided or get_cache_directory() / "hub").expanduser().absolute()


def is_requeued() -> bool:
    """Return whether Slurm or Grid Engine has restarted this job."""
    return any(os.environ.get(name, "0") not in ("", "0") for name in ("SLURM_RESTART_COUNT", "RESTARTED"))


def list_installed_packages() -> dict[str, str]:
    """Return the version of each installed distribution."""
    return {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
