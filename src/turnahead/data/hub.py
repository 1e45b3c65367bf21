"""Download models and data from the Hugging Face Hub into its cache, and find them there again offline.

Paths and checksums come from huggingface_hub. The layout of its cache differs between releases, and with Xet.
"""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from turnahead.data.sources import HubFile
from turnahead.digests import digest
from turnahead.errors import BadInput, StageFailed
from turnahead.store import records
from turnahead.system import host
from turnahead.system.log import get_logger
from turnahead.system.state import set_temporarily

logger = get_logger(__name__)

_CHECK_THE_NAME = "Check the name, or give a directory that holds the model"
_MAX_TIMEOUT = 24 * 3600
_SAFETENSORS = ["*.safetensors", "*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_OTHER_COPIES = ["*/*", "consolidated*"]
"""gpt-oss keeps two more copies of its weights in subdirectories, and Mistral one more under this name."""


def limit_timeouts() -> None:
    """httpcore2 overflows on a timeout of more than 24 days, which some Hub mirrors ask for in place of none."""
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        set_temporarily(constants, name, min(getattr(constants, name), _MAX_TIMEOUT))


def find_cached_file(name: str, revision: str | None, file: str, kind: str = "model") -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        result = try_to_load_from_cache(
            name, file, cache_dir=host.get_hub_cache_directory(), revision=revision, repo_type=kind
        )
    except ValueError:  # It is not the name of a repository.
        return None
    return Path(result) if isinstance(result, str) else None


def get_downloaded_file(name: str, revision: str | None, file: str, kind: str = "model") -> Path:
    path = find_cached_file(name, revision, file, kind)
    if path is None:
        raise StageFailed(f"{name} is not in {host.get_hub_cache_directory()}: run the prepare stage")
    return path


def get_model_directory(name: str, revision: str | None) -> Path:
    return get_downloaded_file(name, revision, "config.json").parent


def get_missing_gib(name: str, revision: str | None) -> float:
    """Return the GiB that remain to be downloaded. The request also detects a wrong name early."""
    from huggingface_hub import is_offline_mode

    if _read_verified_commit(name, revision, "model") or is_offline_mode():
        return 0
    with _translate_hub_errors(name, _CHECK_THE_NAME):
        files = _download_snapshot(name, revision, _SAFETENSORS, dry_run=True)
    return float(sum(file.file_size for file in files if file.will_download)) / host.GIB


def fetch_model(name: str, revision: str | None) -> str:
    """Download a model, and return its commit."""

    def fetch_files() -> Path:
        with _translate_hub_errors(name, _CHECK_THE_NAME):
            directory = Path(_download_snapshot(name, revision, _SAFETENSORS))
            if not any(directory.glob("*.safetensors")):
                _download_snapshot(name, directory.name, ["pytorch_model*.bin"])
        if not (directory / "config.json").exists():
            raise BadInput(
                f"{name} does not hold a model that transformers loads: it has no config.json. "
                "If it is an adapter, download it and give its directory"
            )
        return directory

    return _fetch_once(name, revision, "model", fetch_files)


def _download_snapshot(name: str, revision: str | None, patterns: list[str], **options: Any) -> Any:
    from huggingface_hub import snapshot_download

    return snapshot_download(
        name,
        revision=revision,
        cache_dir=host.get_hub_cache_directory(),
        allow_patterns=patterns,
        ignore_patterns=_OTHER_COPIES,
        **options,
    )


def fetch_data(task: str, source: HubFile, revision: str | None) -> str:
    """Download a task's file, and return its commit."""

    def fetch_files() -> Path:
        from huggingface_hub import hf_hub_download

        with _translate_hub_errors(
            source.repository, f"To go on without it, leave {task} out: --set 'helpfulness.tasks=[...]'"
        ):
            path = hf_hub_download(
                source.repository,
                source.file,
                repo_type="dataset",
                revision=revision,
                cache_dir=host.get_hub_cache_directory(),
            )
        return Path(path).parents[source.file.count("/")]

    return _fetch_once(source.repository, revision, "dataset", fetch_files)


def _get_record_path(name: str, revision: str | None, kind: str) -> Path:
    return host.get_cache_directory() / "turnahead" / "fetched" / f"{digest(kind, name, revision)}.json"


def _read_verified_commit(name: str, revision: str | None, kind: str) -> str | None:
    """Return the commit that was fetched and verified before, if its files are all still there."""
    known = records.load_record(_get_record_path(name, revision, kind))
    if known and all(find_cached_file(name, known["commit"], file, kind) for file in known["files"]):
        return str(known["commit"])
    return None


def _fetch_once(name: str, revision: str | None, kind: str, fetch: Callable[[], Path]) -> str:
    """Fetch and verify, unless that was done before: then no network is asked. Returns the commit."""
    if commit := _read_verified_commit(name, revision, kind):
        return commit
    logger.info(f"prepare: fetching and verifying {name}")
    directory = fetch()
    commit = directory.name
    _verify_checksums(name, commit, kind)
    files = [str(file.relative_to(directory)) for file in directory.rglob("*") if file.is_file()]
    for asked in {revision, commit}:
        records.save_record(_get_record_path(name, asked, kind), {"commit": commit, "files": files})
    return commit


def _verify_checksums(name: str, commit: str, kind: str) -> None:
    """Compare the cached files with the checksums that the Hub publishes."""
    from huggingface_hub import HfApi, is_offline_mode

    if is_offline_mode():
        logger.warning(
            f"{name} is taken from the cache as it is, since HF_HUB_OFFLINE keeps its checksums out of reach"
        )
        return
    with _translate_hub_errors(f"the checksums of {name}", "To take the cache as it is, set HF_HUB_OFFLINE=1"):
        result = HfApi().verify_repo_checksums(
            name, repo_type=kind, revision=commit, cache_dir=host.get_hub_cache_directory()
        )
    if result.mismatches:
        file = result.verified_path / result.mismatches[0]["path"]
        raise BadInput(f"{file.name} of {name} has the wrong checksum. Delete {file.resolve()} and run again")


@contextmanager
def _translate_hub_errors(name: str, remedy: str) -> Iterator[None]:
    from huggingface_hub import errors

    limit_timeouts()
    try:
        yield
    except errors.GatedRepoError:
        raise BadInput(f"{name} is gated: accept its terms on huggingface.co and set HF_TOKEN. {remedy}") from None
    except Exception as error:  # The HTTP client's and Xet's errors share no other base class.
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
            raise
        raise BadInput(f"cannot download {name} ({type(error).__name__}). {remedy}") from None
