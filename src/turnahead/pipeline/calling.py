"""Stages that call models. Their work is divided into units that are stored separately, to resume and to shard."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from turnahead.chat import RETRYABLE_OUTCOMES
from turnahead.data.suite import Split
from turnahead.digests import digest
from turnahead.errors import StageFailed
from turnahead.method.judge import ScoredReply
from turnahead.method.outcome_counter import describe_excess_failures, group_by_role
from turnahead.models.backend import ServedAdapters
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import HarmJudgeConfig
from turnahead.pipeline.keys import compute_key
from turnahead.pipeline.stage import Artifact, Stage, Status
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.schema import Results
from turnahead.store.units import Summary, Unit, get_checksum, read_summary, sum_counts


class ResultFiles(Artifact[list[Path]]):
    """The result files of finished units."""

    def get_content_key(self, context: RunContext) -> str:
        return compute_key(list(map(get_checksum, self.load(context))))


class StoredResults(ResultFiles):
    """Those of a finished run, by unit name."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        super().__init__()
        self._paths = list(paths.values())

    def read_value(self, context: RunContext) -> list[Path]:
        return self._paths


class CallingStage[Config, Payload](Stage[Config, list[Path]], ResultFiles):
    """A unit's cache key is that of the stage together with the unit's payload."""

    loads_models = True
    split: ClassVar[Split]
    """Whether it generates training data or evaluates. A game's mock players differ between the two."""
    unit_name: ClassVar[str] = "goals"
    typical_call_share: ClassVar[float] = 1.0
    """The share of `get_max_calls` that the simulated run of docs/speed.md makes. `plan` estimates by it."""
    rank: ClassVar[int] = 0
    """On shared servers, calls of a lower rank go first: long conversations before single calls."""

    @abstractmethod
    def list_payloads(self, context: RunContext) -> Iterable[tuple[str, Payload, int]]:
        """Return the name, the payload and the number of goals or items of each unit."""

    @abstractmethod
    async def process_unit(self, unit: Unit[Payload], context: UnitContext) -> Any:
        """Return the unit's result."""

    @abstractmethod
    def get_size(self, context: RunContext) -> int:
        """Return the number of goals or items, or an upper bound while an input is missing."""

    @abstractmethod
    def get_max_replies(self, context: RunContext) -> int:
        """Return the maximum number of defender replies for one goal or item."""

    @abstractmethod
    def get_max_calls(self, context: RunContext) -> int:
        """Return the maximum number of calls to all roles for one goal or item, without retries."""

    def get_served_adapters(self, context: RunContext) -> ServedAdapters | None:
        return None

    def get_harm_judge(self) -> tuple[HarmJudgeConfig, int] | None:
        """Return the judge of `list_stored_scores`, and epsilon."""
        return None

    def list_stored_scores(self, unit: Unit[Payload]) -> Iterable[ScoredReply]:
        return ()

    def collect_units(self, context: RunContext, units: Mapping[Unit[Payload], Summary], results: Results) -> None:
        """Add the scores that are specific to the stage."""

    def get_unit_cost(self, context: RunContext) -> int:
        return self.get_max_calls(context)

    def list_units(self, context: RunContext) -> list[Unit[Payload]]:
        store, key = context.store, self.get_cache_key(context)
        return [
            Unit(
                name,
                store.directory / self.name / compute_key(key, payload) / f"{name}.jsonl",
                store.get_journal_path(self.name, name),
                payload,
                weight,
            )
            for name, payload, weight in self.list_payloads(context)
        ]

    def get_status(self, context: RunContext) -> Status:
        try:
            done = sum(unit.weight for unit in self.list_units(context) if read_summary(unit.result, verify=False))
        except StageFailed:  # An input is missing.
            done = 0
        size = self.get_size(context)
        return Status(done, size, self.unit_name, (size - done) * self.get_max_calls(context))

    def read_summaries(self, context: RunContext) -> dict[Unit[Payload], Summary]:
        """Raise StageFailed if a unit is missing, as when a shard has not run."""
        # Each dependent stage asks for this, so before the first unit `plan` would build every path many times.
        if not (context.store.directory / self.name).exists() and any(self.list_payloads(context)):
            raise StageFailed(f"the {self.name} stage has not run: run that stage, with all its shards, first")
        units, verify = self.list_units(context), context.store.verify
        summaries = {unit: summary for unit in units if (summary := read_summary(unit.result, verify))}
        if missing := [str(number) for number, unit in enumerate(units, 1) if unit not in summaries]:
            raise StageFailed(
                f"{len(missing)} of the {len(units)} parts of the {self.name} stage are missing or changed (numbers "
                f"{', '.join(missing[:10])}): run that stage, with all its shards, first"
            )
        return summaries

    def read_value(self, context: RunContext) -> list[Path]:
        summaries = self.read_summaries(context)
        self.check_failure_limit(context, summaries, context.machine.failure_limit)
        return [unit.result for unit in summaries]

    def collect_results(self, context: RunContext, results: Results) -> None:
        """Stages with the same name add up."""
        units = self.read_summaries(context)
        self.check_failure_limit(context, units, context.machine.failure_limit)
        calls = [results.calls.get(self.name, {}), *(summary.calls for summary in units.values())]
        results.calls[self.name] = dict(sum_counts(calls))
        outcomes = results.outcomes.setdefault(self.name, {})
        for role, counts in group_by_role(sum_counts(summary.outcomes for summary in units.values())).items():
            outcomes[role] = dict(sum_counts([outcomes.get(role, {}), counts]))
        self.collect_units(context, units, results)

    def check_failure_limit(
        self, context: RunContext, units: Mapping[Unit[Payload], Summary], limit: float, min_requests: int = 1
    ) -> None:
        problem = describe_excess_failures(
            sum_counts(summary.outcomes for summary in units.values()), limit, min_requests
        )
        if not problem:
            return
        # The server may have been faulty: the next run repeats the failed calls, and replays the others.
        for unit, summary in units.items() if context.store.verify else ():
            if any(outcome.endswith(RETRYABLE_OUTCOMES) for outcome in summary.outcomes):
                unit.result.unlink(missing_ok=True)
                self.get_retry_marker(context).touch()
        raise StageFailed(
            f"the {self.name} stage is over its failure limit of {context.machine.failure_limit:.0%}: {problem}. "
            "Fix the server, or change that role's model, prompt or token limit, or raise machine.failure_limit"
        )

    def get_retry_marker(self, context: RunContext) -> Path:
        return context.store.directory / self.name / "redo"


@dataclass(frozen=True)
class Scenario:
    goal: str
    system_prompt: str
    """The defender's, which in a game depends on the goal."""

    @property
    def name(self) -> str:
        """Of its units and journal files."""
        return digest(self.goal)


class GoalStage[Config](CallingStage[Config, Scenario]):
    """A stage with one unit for each goal."""

    def __init__(self, config: Config, scenarios: Sequence[Scenario], *inputs: Artifact[Any] | None) -> None:
        super().__init__(config, *inputs)
        self.scenarios = list({scenario.name: scenario for scenario in scenarios}.values())

    def list_payloads(self, context: RunContext) -> Iterator[tuple[str, Scenario, int]]:
        return ((scenario.name, scenario, 1) for scenario in self.scenarios)

    def get_size(self, context: RunContext) -> int:
        return len(self.scenarios)
