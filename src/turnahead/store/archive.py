"""Archive an earlier run's verdict, so that it is neither mistaken for a later run's nor lost."""

from turnahead.store.store import Store

PASSED_DIRECTORY, REJECTED_DIRECTORY = "adapter", "adapter-rejected"
"""An adapter that did not pass has another name, so that no script uses it by mistake."""
WEIGHTS_FILE = "adapter_model.safetensors"
_REPORT_FILES = ("results.json", "report.html", "report.md", "manifest.json")


def archive_reports(store: Store) -> None:
    store.archive_paths(*(store.directory / name for name in _REPORT_FILES))


def archive_adapters(store: Store) -> None:
    directories = (store.directory / name for name in (PASSED_DIRECTORY, REJECTED_DIRECTORY))
    store.archive_paths(*(directory for directory in directories if (directory / WEIGHTS_FILE).exists()))
