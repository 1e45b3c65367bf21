"""Set runs side by side: their figures, their paired differences, and what differs in their settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path

from turnahead.method.attacks.replay import REPLAY
from turnahead.reporting.grid import Grid, GridPoint
from turnahead.reporting.report import format_table
from turnahead.reporting.tables import Table, format_worst_case
from turnahead.results.effects import Effect, compare_arms
from turnahead.results.labels import format_estimate, format_metric
from turnahead.results.schema import ArmScores, AttackScores, Results

_ABSENT = "-"
_MAX_DETAILED_RUNS = 3
_MAX_NAMING_SETTINGS = 4
_ENVIRONMENT = ("revision of", "prompt ", "items ", "turnahead", "runtime")
"""The entries of a manifest that can move a figure."""
_OF_THE_MEASUREMENT = ("attacks.", "judging.", "epsilon", "rubric", "models.attacker", "models.eval_judge")
_ONLY_FOR_TRAINING = (
    "trees.",
    "pairs.",
    "training.",
    "gate",
    "dose",
    "looks",
    "models.judge.",
    "goals.train",
    "goals.held_out",
)


@dataclass(frozen=True)
class Comparison:
    """Print it for the text of `turnahead compare`."""

    runs: dict[str, Results]
    """By the path that was given."""
    differences: list[Effect]
    """Of each later run against the first. An arm is named as in `2 future`, by its run's number and its own name."""
    settings: dict[str, list[object]]
    """Those that differ, with each run's value."""
    notes: list[str]

    @property
    def grid(self) -> Grid:
        """The runs, named by the settings that differ, and by their directories where those do not tell them apart."""
        keys = [key for key in self.settings if any(key in results.settings for results in self.runs.values())]
        labels = [{key: str(self.settings[key][index]) for key in keys} for index in range(len(self.runs))]
        if len(keys) > _MAX_NAMING_SETTINGS or len(set(map(str, labels))) < len(labels):
            parent = commonpath([Path(name).absolute().parent for name in self.runs])
            labels = [{"run": str(Path(name).absolute().relative_to(parent))} for name in self.runs]
        return Grid(list(map(GridPoint, labels, self.runs.values(), strict=True)))

    def __repr__(self) -> str:
        if len(self.runs) > _MAX_DETAILED_RUNS:
            return "\n".join([repr(self.grid), *self.notes, "For paired differences, compare up to three runs."])
        runs = [[str(number), name, results.profile] for number, (name, results) in enumerate(self.runs.items(), 1)]
        tables = [
            Table("Runs", ["Run", "Results", "Kind"], runs),
            self._build_metric_table(),
            self._build_difference_table(),
            self._build_settings_table(),
        ]
        return "\n".join([*(format_table(table) for table in tables if table.rows), *self.notes])

    def _format_label(self, metric: str) -> str:
        labels = {name: text for results in self.runs.values() for name, text in results.labels.items()}
        return format_metric(metric, next(iter(self.runs.values())).model_copy(update={"labels": labels}))

    def _build_metric_table(self) -> Table:
        rows: dict[tuple[str, str], list[str]] = {}
        for column, results in enumerate(self.runs.values()):
            for name, arm in results.arms.items():
                for metric, estimate in arm.list_metrics():
                    if not metric.endswith(".average"):  # It may be over other sets in each run.
                        row = rows.setdefault((metric, name), [_ABSENT] * len(self.runs))
                        row[column] = f"{format_estimate(estimate, metric)}, n = {estimate.n:,}"
        metrics = list(dict.fromkeys(metric for metric, _ in rows))
        ordered = sorted(rows, key=lambda key: metrics.index(key[0]))
        header = ["Measure", "Arm", *(f"Run {number}" for number in range(1, len(self.runs) + 1))]
        return Table(
            "Each run's own figures", header, [[self._format_label(m), arm, *rows[m, arm]] for m, arm in ordered]
        )

    def _build_difference_table(self) -> Table:
        rows = []
        for effect in self.differences:
            difference = [
                format_estimate(effect.difference, effect.metric, "+"),
                f"{effect.difference.n:,}",
                format_worst_case(effect),
            ]
            rows.append([f"{effect.arm} - {effect.against}", self._format_label(effect.metric), *difference])
        header = ["Run and arm", "Measure", "Difference (95%)", "n", "Worst case"]
        return Table("Paired differences, on the goals and items that both runs have", header, rows)

    def _build_settings_table(self) -> Table:
        header = ["Setting", *(f"Run {number}" for number in range(1, len(self.runs) + 1))]
        return Table("What differs", header, [[key, *map(str, values)] for key, values in self.settings.items()])


def compare_results(runs: Mapping[str, Results]) -> Comparison:
    first, *later = runs.values()
    differences, notes = [], []
    for number, results in enumerate(later, 2):
        shared = sorted(set(results.goals) & set(first.goals))
        if not shared:
            notes.append(f"Run {number} shares no known goal with run 1, so their ASR is not paired.")
        for treatment, baseline in _list_arm_pairs(results, first):
            treatment_scores = _select_shared_scores(results, treatment, first, baseline, shared)
            baseline_scores = _select_shared_scores(first, baseline, results, treatment, shared)
            result = compare_arms(
                f"{number} {treatment}", f"1 {baseline}", treatment_scores, baseline_scores, (), results.clusters
            )
            differences += [effect for effect in result if not effect.metric.startswith("t_avg")]
    settings = _list_differing_settings(list(runs.values()))
    if not settings:
        notes.append("The runs have the same settings.")
    elif any(key.startswith(_OF_THE_MEASUREMENT) for key in settings):
        notes.append("The attacks or the judge differ, so a difference in ASR need not be the model's.")
    return Comparison(dict(runs), differences, settings, notes)


def _list_arm_pairs(results: Results, first: Results) -> list[tuple[str, str]]:
    """Return each run's last arm, which is its final model, and the arms of one name."""
    last = list(results.arms)[-1], list(first.arms)[-1]
    return list(dict.fromkeys([last, *((arm, arm) for arm in results.arms if arm in first.arms)]))


def _select_shared_scores(results: Results, arm: str, other: Results, other_arm: str, goals: list[str]) -> ArmScores:
    """Return an arm's records of the goals, repeats and items that the other run has too."""
    treatment, baseline, part = results.arms[arm], other.arms[other_arm], ArmScores()
    locations = {goal: location for location, goal in enumerate(results.goals)}
    for name, attack in treatment.goal_attacks.items():
        if goals and attack.outcomes and name in baseline.attacks and baseline.attacks[name].outcomes:
            repeats = min(len(attack.outcomes[0]), len(baseline.attacks[name].outcomes[0]))
            rows = [locations[goal] for goal in goals]
            ends = [list(zip(attack.outcomes[row], attack.queries[row], strict=True))[:repeats] for row in rows]
            part.attacks[name] = AttackScores.from_episodes(
                ends, attack.budget, [attack.settled[row][:repeats] for row in rows]
            )
    is_same_file = results.settings.get("attacks.replay.file") == other.settings.get("attacks.replay.file")
    if (
        REPLAY in treatment.attacks
        and is_same_file
        and results.settings["attacks.repeats"] == other.settings["attacks.repeats"]
    ):
        part.attacks[REPLAY] = treatment.attacks[REPLAY]
    for metric, sample_scores in treatment.items.items():
        contents = results.manifest.get(f"items {metric}")
        if metric in baseline.items and contents == other.manifest.get(f"items {metric}"):
            part.items[metric] = sample_scores[: len(baseline.items[metric])]  # A limit takes items from the first on.
    return part


def _list_differing_settings(runs: list[Results]) -> dict[str, list[object]]:
    def list_descriptors(results: Results) -> Iterator[tuple[str, object]]:
        yield from results.settings.items()
        yield from (entry for entry in results.manifest.items() if entry[0].startswith(_ENVIRONMENT))

    tables, differing = [dict(list_descriptors(results)) for results in runs], {}
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table.get(key, _ABSENT) for table in tables]
        counted = values
        if key.startswith(_ONLY_FOR_TRAINING):
            counted = [value for value, run in zip(values, runs, strict=True) if run.training]
        if any(value != counted[0] for value in counted):
            differing[key] = values
    return differing
