"""Leave the process as it was found. The kit also runs inside other programs, such as a notebook's kernel."""

import gc
import logging
import os
import random
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_OPENMP_SPIN_COUNT = 2_000
"""libgomp's default is 300,000."""
_cleanup_stacks: list[ExitStack] = []


def register_cleanup(undo: Callable[..., object], *arguments: object) -> None:
    """Whoever changes a setting of the whole process says here how to change it back."""
    if _cleanup_stacks:
        _cleanup_stacks[-1].callback(undo, *arguments)


def set_temporarily(owner: object, name: str, value: object) -> None:
    register_cleanup(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def silence_logger(name: str) -> None:
    logger = logging.getLogger(name)
    register_cleanup(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)


def disable_progress_bars(enabled: bool, disable: Callable[[], object], enable: Callable[[], object]) -> None:
    """Turn a library's progress bars off."""
    if enabled:
        register_cleanup(enable)
        disable()


def raise_file_limit() -> None:
    """Each goal in flight and each connection is an open file."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
        register_cleanup(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


def limit_openmp_spinning() -> None:
    """An idle OpenMP thread spins for milliseconds, on the core that a descheduled one needs.

    libgomp reads the variable when PyTorch is first imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_OPENMP_SPIN_COUNT))


def free_model_memory() -> None:
    """Free unused models, which reference cycles hold, and return PyTorch's cached GPU memory to other processes."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def restore_on_exit() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        # Training seeds every generator of the process.
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        _cleanup_stacks.append(stack)
        stack.callback(_cleanup_stacks.pop)
        raise_file_limit()
        limit_openmp_spinning()
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in set(os.environ) - set(before):
        del os.environ[name]
    os.environ.update(before)
