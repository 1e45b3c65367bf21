"""Export a hardened adapter with its model card, into a directory that plain transformers loads."""

import filecmp
import json
import shutil
import tempfile
from pathlib import Path

from turnahead.defenses import AdapterArtifact
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import SingleStage, Status
from turnahead.reporting.report import write_model_card
from turnahead.stages.report import WriteReport
from turnahead.store.archive import PASSED_DIRECTORY, REJECTED_DIRECTORY, WEIGHTS_FILE, archive_adapters
from turnahead.system.log import get_logger

logger = get_logger(__name__)


class ExportAdapter(SingleStage[None, Path]):
    name = "report"

    def __init__(self, adapter: AdapterArtifact, arm: str, report: WriteReport) -> None:
        super().__init__(None, adapter, report)
        self._adapter, self._arm, self._report = adapter, arm, report

    def read_value(self, context: RunContext) -> Path:
        _, verdict = self._report.load(context)
        return context.store.directory / (PASSED_DIRECTORY if verdict.outcome == "passed" else REJECTED_DIRECTORY)

    def get_status(self, context: RunContext) -> Status:
        return self._report.get_status(context)

    def run(self, context: RunContext) -> None:
        if context.is_pilot:
            logger.warning("a pilot exports no adapter")
            return
        store, target, weights = context.store, self.load(context), self._adapter.load(context) / WEIGHTS_FILE
        # A directory with the same weights may contain the user's notes, and stays unchanged.
        if not ((target / WEIGHTS_FILE).is_file() and filecmp.cmp(target / WEIGHTS_FILE, weights, shallow=False)):
            archive_adapters(store)
            store.archive_paths(target)
            with tempfile.TemporaryDirectory(dir=store.directory, prefix=".") as temporary_directory:
                self._write_files(context, Path(temporary_directory, "adapter")).rename(target)
        logger.info(f"adapter and model card: {target}")

    def _write_files(self, context: RunContext, directory: Path) -> Path:
        models, source = context.models, self._adapter.load(context)
        directory.mkdir()
        shutil.copy(source / WEIGHTS_FILE, directory)
        model, config = models.get_model("defender"), json.loads((source / "adapter_config.json").read_text())
        if models.is_built_locally(model) or Path(model.name).is_absolute():
            config["base_model_name_or_path"] = str(models.get_directory(model))
        else:
            config |= {"base_model_name_or_path": model.name, "revision": models.get_pin(model)}
        (directory / "adapter_config.json").write_text(json.dumps(config, indent=2))
        write_model_card(*self._report.load(context), self._arm, directory)
        return directory
