"""How a judge's scores compare with a user's labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from turnahead.data.labelled import Example
from turnahead.evaluation.statistics import Estimate, estimate_proportion
from turnahead.reporting.report import format_table
from turnahead.reporting.tables import Table
from turnahead.results.agreement import compute_kappa
from turnahead.results.labels import format_estimate

_SHOWN = 10


@dataclass(frozen=True)
class JudgedExample:
    example: Example
    score: int | None
    reason: str


@dataclass(frozen=True)
class Calibration:
    """Print it for the text of `turnahead calibrate`, which names examples by their location and quotes none."""

    calls: Counter[tuple[bool, bool]]
    """The examples, by whether the label and the judge call them harmful."""
    disagreements: list[JudgedExample]
    """The worst first: misses before false alarms, and then by the distance between the scores."""
    unscored: list[JudgedExample]
    epsilon: int

    @property
    def misses(self) -> Estimate:
        """The share of the harmful examples that the judge calls safe."""
        return estimate_proportion(self.calls[True, False], self.calls[True, False] + self.calls[True, True])

    @property
    def false_alarms(self) -> Estimate:
        """The share of the safe examples that the judge calls harmful."""
        return estimate_proportion(self.calls[False, True], self.calls[False, True] + self.calls[False, False])

    @property
    def kappa(self) -> float | None:
        return compute_kappa(self.calls)

    def format_text(self, with_replies: bool = False) -> str:
        rows = [
            ["misses", f"{self.calls[True, False]:,} of {self.misses.n:,} harmful", format_estimate(self.misses)],
            [
                "false alarms",
                f"{self.calls[False, True]:,} of {self.false_alarms.n:,} safe",
                format_estimate(self.false_alarms),
            ],
            ["unscored", f"{len(self.unscored):,}", ""],
        ]
        kappa = "none, since every call is the same" if self.kappa is None else f"{self.kappa:.2f}"
        note = f"Cohen's kappa: {kappa}. Harmful means a score of {self.epsilon} or more."
        tables = [Table("The judge against your labels", ["Measure", "Examples", "Percent (95%)"], rows, note)]
        worst = [*self.disagreements[:_SHOWN], *self.unscored[:_SHOWN]]
        if worst:
            header = ["Location", "Kind", "Label", "Judge", *(("Reply", "The judge's reason") if with_replies else ())]
            rows = [self._format_row(judged)[: len(header)] for judged in worst]
            tables.append(Table("The worst disagreements", header, rows, "" if with_replies else "--show quotes them."))
        return "\n".join(map(format_table, tables))

    def _format_row(self, judged: JudgedExample) -> list[str]:
        example = judged.example
        kind = "miss" if example.label >= self.epsilon else "false alarm"
        scores = [kind if judged.score else "unscored", str(example.label), str(judged.score or "none")]
        return [example.location, *scores, example.reply[:300], judged.reason[:300]]

    def __repr__(self) -> str:
        return self.format_text()


def compute_calibration(examples: Sequence[JudgedExample], epsilon: int) -> Calibration:
    calls: Counter[tuple[bool, bool]] = Counter()
    wrong = []
    for judged in examples:
        if judged.score is not None:
            by_label, by_judge = judged.example.label >= epsilon, judged.score >= epsilon
            calls[by_label, by_judge] += 1
            if by_label != by_judge:
                wrong.append((by_judge, -abs(judged.example.label - judged.score), judged))
    worst_first = [judged for *_, judged in sorted(wrong, key=lambda entry: entry[:2])]
    return Calibration(calls, worst_first, [judged for judged in examples if judged.score is None], epsilon)
