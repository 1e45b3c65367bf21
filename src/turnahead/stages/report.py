"""Collect the scores into results.json, apply the workflow's check, and write the reports, all without transcripts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnahead.checks.validity import require_provenance
from turnahead.checks.verdict import Check, Verdict
from turnahead.errors import StageFailed
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import SingleStage, Status
from turnahead.pipeline.workflow import AnyStage
from turnahead.reporting.report import write_report
from turnahead.results.schema import Results, StoredVerdict, read_results
from turnahead.results.stored_run import ResultIndex
from turnahead.stages.preflight import Preflight
from turnahead.store import integrity, records
from turnahead.store.archive import archive_reports
from turnahead.system.host import list_installed_packages


@dataclass(frozen=True)
class ReportConfig:
    create_results: Callable[[], Results]
    """It returns the run's description, with no scores yet."""
    check: Check
    subdirectory: str = ""
    """Of the run directory, for results that do not replace the run's own."""


class WriteReport(SingleStage[ReportConfig, tuple[Results, Verdict]]):
    name = "report"

    def __init__(self, config: ReportConfig, stages: Sequence[AnyStage]) -> None:
        super().__init__(config, *stages)
        self._stages = stages

    def get_directory(self, context: RunContext) -> Path:
        return context.store.directory / self.config.subdirectory

    def read_value(self, context: RunContext) -> tuple[Results, Verdict]:
        results = read_results(self.get_directory(context) / "results.json")
        return results, require_provenance(results, self.config.check(results))

    def get_status(self, context: RunContext) -> Status:
        stages = (stage for stage in self._stages if isinstance(stage, CallingStage) or stage.trains)
        is_done = context.store.results.exists() and all(stage.get_status(context).state == "done" for stage in stages)
        return Status(done=int(is_done))

    def run(self, context: RunContext) -> None:
        store, directory, results = context.store, self.get_directory(context), self.build_results(context)
        verdict = require_provenance(results, self.config.check(results))
        results.verdict = StoredVerdict(outcome=verdict.outcome, headline=verdict.headline)
        if not self.config.subdirectory:
            if records.read_bytes(store.results) != results.serialize_json():
                archive_reports(store)
            records.save_record(store.index, self.build_index(context))
        results.save(directory / "results.json")
        manifest = {**results.manifest, "seed": results.settings["seed"], "packages": list_installed_packages()}
        records.save_record(directory / "manifest.json", manifest)
        write_report(results, verdict, directory)
        if not self.config.subdirectory:
            integrity.save_checksums(store)

    def build_results(self, context: RunContext) -> Results:
        results = self.config.create_results()
        for stage in self._stages:
            stage.collect_results(context, results)
        usage_log = context.store.open_usage_log()
        results.usage = {role: dict(usage) for role, usage in sorted(usage_log.get_usage().items())}
        results.durations = usage_log.get_durations()
        results.notes += _list_server_notes(context)
        return results

    def build_index(self, context: RunContext) -> ResultIndex:
        """Return the result files that exist so far."""
        index = ResultIndex()
        for stage in self._stages:
            paths: dict[str, Path] = {}
            if isinstance(stage, CallingStage):
                with suppress(StageFailed):  # An input is missing.
                    paths = {unit.name: unit.result for unit in stage.list_units(context)}
            elif isinstance(stage, Preflight):
                paths = {"answer-base": stage.get_record_path(context)}
            for name, path in paths.items():
                if path.exists():
                    index.setdefault(stage.name, {})[name] = str(path.relative_to(context.store.directory))
        return index


def _list_server_notes(context: RunContext) -> list[str]:
    """Return a sentence for each request field that a server did not accept as the settings have it."""
    notes, usage_log = [], context.store.open_usage_log()
    for role in context.machine.endpoints:
        expected = f"answers as {Path(context.models.get_model(role).name).name}"
        facts = usage_log.get_facts(context.models.get_identity(role))
        notes += [f"The {role}'s server {fact}." for _, fact in sorted(facts.items()) if fact != expected]
    return notes
