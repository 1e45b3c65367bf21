"""The results of a finished run, with their verdict."""

import os
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, SkipValidation, field_serializer

from turnahead.checks.expected import Expected
from turnahead.checks.selection import select_check
from turnahead.checks.validity import require_provenance
from turnahead.checks.verdict import Verdict
from turnahead.errors import BadInput
from turnahead.reporting.report import print_report
from turnahead.results.schema import Results, read_results


class RunResults(Results):
    """All of results.json, and what follows from it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    folder: Path = Field(exclude=True)
    verdict: SkipValidation[Verdict]  # type: ignore[assignment]

    @field_serializer("verdict")
    def _serialize_verdict(self, verdict: Verdict) -> dict[str, str]:
        return {"outcome": verdict.outcome, "headline": verdict.headline}

    @property
    def expected(self) -> Expected | None:
        return self.verdict.expected

    @property
    def status(self) -> int:
        """What `turnahead check` would exit with."""
        return self.verdict.status

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def show(self) -> None:
        """Print the tables and the verdict."""
        print_report(self, self.verdict)

    def __repr__(self) -> str:
        return f"<results of {self.profile} in {self.folder}: {self.verdict.headline}>"


def load(path: str | os.PathLike[str], expected: str | os.PathLike[str] | None = None) -> RunResults:
    """Read a run directory or a results.json, and check it against `expected` or its profile's expected results."""
    file = Path(path).absolute()
    if file.is_dir():
        file /= "results.json"
    if not file.exists() and file.with_name("run.json").exists():
        earlier = " Earlier results are in its directory `earlier`." if file.with_name("earlier").exists() else ""
        raise BadInput(f"the run in {file.parent} has not finished, so there are no results to check.{earlier}")
    results = read_results(file)
    verdict = require_provenance(results, select_check(results, Path(expected) if expected else None)(results))
    fields: dict[str, Any] = dict(results) | {"verdict": verdict, "folder": file.parent}
    return RunResults.model_construct(**fields)
