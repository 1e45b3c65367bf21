"""Attack additional goals if the analyses so far are inconclusive. The goals of each analysis are fixed in advance."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from turnahead.pipeline.calling import Scenario
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import Artifact
from turnahead.results.findings import needs_another_analysis
from turnahead.results.schema import ArmScores, Results
from turnahead.stages.attacks import AttackConfig, RunAttacks
from turnahead.store.units import Summary, Unit


@dataclass(frozen=True)
class StoppingRule:
    goal_counts: list[int]
    """The cumulative number of goals at each analysis. The first is the published protocol."""
    until: str
    training_seeds: int


class ContinuationDecision(Artifact[bool]):
    """Whether an effect is still inconclusive after the attacks of `earlier`."""

    def __init__(self, rule: StoppingRule, earlier: Sequence[RunAttacks]) -> None:
        super().__init__(*earlier)
        self._rule, self._earlier = rule, earlier

    def read_value(self, context: RunContext) -> bool:
        rule, arms = self._rule, self._earlier[0].arms.load(context)
        if len(self._earlier) >= len(rule.goal_counts) or not all(stage.load(context) for stage in self._earlier):
            return False
        settings = {"looks.until": rule.until, "training_seeds": rule.training_seeds}
        results = Results(profile="interim", arms={arm.name: ArmScores() for arm in arms}, settings=settings)
        results.looks = rule.goal_counts
        for stage in self._earlier:
            stage.collect_results(context, results)
        return needs_another_analysis(results)


class RunInterimAttacks(RunAttacks):
    def __init__(
        self, config: AttackConfig, scenarios: Sequence[Scenario], rule: StoppingRule, earlier: Sequence[RunAttacks]
    ) -> None:
        """`earlier` has the first attacks, and those of each interim analysis before this one."""
        self._is_needed = ContinuationDecision(rule, earlier)
        super().__init__(config, scenarios, earlier[0].arms, self._is_needed)
        self.name, self._rule, self._earlier = f"look{len(earlier) + 1}", rule, earlier

    @property
    def timing_names(self) -> Sequence[str]:
        return [self.name, self._earlier[0].name]  # A pilot may have stopped at the first analysis.

    def list_payloads(self, context: RunContext) -> Iterator[tuple[str, Scenario, int]]:
        return super().list_payloads(context) if self._is_needed.load(context) else iter(())

    def get_size(self, context: RunContext) -> int:
        is_skipped = self._is_needed.is_available(context) and not self._is_needed.load(context)
        return 0 if is_skipped else super().get_size(context)

    def collect_units(self, context: RunContext, units: Mapping[Unit[Scenario], Summary], results: Results) -> None:
        results.looks = self._rule.goal_counts if len(self._rule.goal_counts) > 1 else []
        if units:
            paths = [path for stage in (*self._earlier[1:], self) for path in stage.load(context)]
            for arm, summaries in self.read_summaries_by_arm(context, paths).items():
                results.arms[arm].further = self.compute_scores(summaries)
