"""Copy an adapter that the user gives into the run, with the chat template that it was trained with."""

import json
import tempfile
from pathlib import Path

from turnahead.digests import digest, digest_file
from turnahead.errors import BadInput
from turnahead.formats import CHAT_TEMPLATE_FILE
from turnahead.models.catalog import ModelCatalog
from turnahead.store.store import Store
from turnahead.system.files import read_text
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def get_adapter_pin(arm: str) -> str:
    return f"adapter of {arm}"


def list_adapter_files(directory: Path) -> list[Path]:
    files = [directory / name for name in _ADAPTER_FILES]
    if not all(file.is_file() for file in files):
        raise BadInput(f"{directory} does not hold a PEFT adapter: expected {' and '.join(_ADAPTER_FILES)}")
    return files


def import_adapter(models: ModelCatalog, store: Store, directory: Path, role: str = "defender") -> str:
    """Return the digest under which the adapter is stored."""
    files = list_adapter_files(directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if template := _find_own_template(models, directory, role):
            files.append(Path(temporary_directory, CHAT_TEMPLATE_FILE))
            files[-1].write_text(template, "utf-8")
        name = digest([digest_file(file) for file in files])
        if store.find_adapter(name) is None:
            store.store_adapter(name, files)
    return name


def _find_own_template(models: ModelCatalog, directory: Path, role: str) -> str | None:
    """Return the adapter's chat template if it differs from the defender's and can be applied."""
    template = _read_template(directory)
    if template is None:
        return None
    if not models.runs_locally(role):
        logger.warning(
            f"{directory} has a chat template, and the defender's server applies its own. They must be the same"
        )
        return None
    if template.strip() == (_read_template(models.get_directory(models.get_model(role))) or "").strip():
        return None
    if models.list_served_models([role]):
        raise BadInput(
            f"the adapter in {directory} has another chat template than its base model, and one vLLM server applies "
            "only one. Give the adapter's directory as --model, or set machine.backend=local"
        )
    return template


def _read_template(directory: Path) -> str | None:
    if (directory / CHAT_TEMPLATE_FILE).is_file():
        return read_text(directory / CHAT_TEMPLATE_FILE)
    path = directory / "tokenizer_config.json"
    try:
        template = json.loads(read_text(path)).get("chat_template") if path.is_file() else None
    except ValueError as error:
        raise BadInput(f"{path}: not valid JSON: {error}") from None
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template or None
