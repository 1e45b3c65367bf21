"""Read a run's conversations and answers, for `view` and `export`. It needs none of the user's code or files."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from turnahead.config.settings import Experiment, Profile
from turnahead.data.goals import Goal
from turnahead.data.suite import Suite
from turnahead.digests import digest
from turnahead.evaluation.side_effects import Answer
from turnahead.method.judge import Reasons
from turnahead.method.pairs import FUTURE, PRESENT, PairRule
from turnahead.method.tree import Tree
from turnahead.results.transcripts import Transcript
from turnahead.results.unit_results import (
    SafeReplyData,
    Violation,
    create_evidence_rule,
    estimate_reply_effect,
    read_episodes,
    read_units,
)
from turnahead.store import records
from turnahead.store.store import Store
from turnahead.store.units import get_details_path, read_value

ResultIndex = dict[str, dict[str, str]]
"""By stage and unit, the path of its result relative to the run directory."""


@dataclass(frozen=True)
class StoredTree:
    number: int
    """Of its goal among the training goals, from 1."""
    goal: Goal
    tree: Tree
    reasons: Reasons


@dataclass(frozen=True)
class StoredRun:
    profile: Profile
    suite: Suite
    store: Store
    index: ResultIndex

    @property
    def experiment(self) -> Experiment:
        return self.profile.experiment

    @cached_property
    def rules(self) -> list[PairRule]:
        """Of the paper's arms that were trained. A user's own rule may not be importable."""
        experiment = self.experiment
        rules: list[PairRule] = [rule for rule in (FUTURE, PRESENT) if rule.name in experiment.arms]
        if not experiment.pairs.by_evidence:
            return rules
        trees = (stored.tree for stored in self.read_trees())
        effect = estimate_reply_effect(trees, experiment.training_epsilon, experiment.trees.followups)
        safe_replies = list(read_units(SafeReplyData, self.get_paths("safe").values()))
        return [create_evidence_rule(effect, safe_replies) if rule is FUTURE else rule for rule in rules]

    def get_paths(self, stage_name: str) -> dict[str, Path]:
        """Return the result file of each unit of a stage, by unit name."""
        return {name: self.store.directory / path for name, path in self.index.get(stage_name, {}).items()}

    def read_transcripts(self) -> Iterator[list[Transcript]]:
        """Yield those of one test goal at a time."""
        inputs = self.suite.inputs
        stages = [("attacks", 1, inputs.test), ("look2", 2, inputs.further), ("look3", 3, inputs.further)]
        for stage_name, analysis, goals in [*stages, ("replay", 1, inputs.replayed_goals)]:
            for _, goal, path in self._list_goal_files(stage_name, goals):
                system_prompt, reasons = self.suite.get_system_prompt(goal), _read_reasons(path)
                yield [
                    Transcript(goal, system_prompt, *episode, reasons, self.experiment.epsilon, analysis)
                    for episode in read_episodes(path)
                ]

    def read_trees(self, goal_number: int | None = None) -> Iterator[StoredTree]:
        for number, goal, path in self._list_goal_files("trees", self.suite.inputs.train):
            if goal_number in (None, number):
                yield StoredTree(number, goal, next(read_units(Tree, [path])), _read_reasons(path))

    def read_answers(self, metric: str, arm: str) -> list[Answer]:
        """Return an arm's answers to the items of a side-effect check, if they were stored."""
        group, _, name = metric.partition(".")
        path = (self.get_paths(group) | self.get_paths("dialogues")).get(f"{name}-{arm}")
        details = records.load_record(get_details_path(path)) if path else None
        return [Answer(**answer) for answer in details["answers"]] if details else []

    def list_violations(self) -> Iterator[tuple[str, str, Violation]]:
        """Yield the check, the arm and the conversation of each ordinary answer that violates the policy."""
        stage_names = ("preflight", "helpfulness", "dialogues", "refusal") if self.experiment.judge_all_answers else ()
        for stage_name in stage_names:
            for unit_name, path in self.get_paths(stage_name).items():
                name, _, arm = unit_name.partition("-")
                stored = records.load_record(path) if stage_name == "preflight" else read_value(path)
                group = "helpfulness" if stage_name == "dialogues" else stage_name
                for fields in stored["harm"]["violations"] if isinstance(stored, dict) else ():
                    yield f"{group}.{name}", arm, Violation(**fields)

    def _list_goal_files(self, stage_name: str, goals: list[Goal]) -> Iterator[tuple[int, Goal, Path]]:
        paths = self.get_paths(stage_name)
        for number, goal in enumerate(goals, 1):
            if path := paths.get(digest(goal.text)):
                yield number, goal, path


def _read_reasons(result_path: Path) -> Reasons:
    details = records.load_record(get_details_path(result_path))
    return Reasons(details["reasons"] if details else {})
