"""The errors that users see, each with its exit status. No message may hold a transcript or a token."""

import errno

AGAIN = "Finished calls are kept: the same command continues (for a served model under test, with --resume)"
_DISK_FULL = ("No space left", "quota exceeded", "File too large", "unexpected pos")
"""Some libraries wrap the system's error in their own, and keep only such words."""


class TurnaheadError(Exception):
    status = 2


class BadInput(TurnaheadError):
    """The input or the host is unfit; running again unchanged will not help."""


class StageFailed(TurnaheadError):
    """A stage stopped early. Its finished calls are in the journal, so the same command continues."""

    status = 4


def translate_host_error(error: Exception) -> StageFailed | None:
    """Return a failure of the machine, in words that name the remedy. None for any other error."""
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if is_full or any(words in str(error) for words in _DISK_FULL):
        return StageFailed(f"the disk is full, or a quota is reached. Free some space. {AGAIN}")
    if isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        return StageFailed(f"out of memory. Lower machine.batch, machine.cache_gib or machine.pack_tokens. {AGAIN}")
    if isinstance(error, OSError) and error.strerror:
        return StageFailed(f"{error.filename or 'a file'}: {error.strerror}")
    return None
