"""What a run is tried on: its goals, the defender's system prompt and the item sets.

`Suite` serves public data and a user's files. A game extends it with goals, items and players of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from turnahead.chat import Chat, Message, Similarity
from turnahead.config.models import Model
from turnahead.config.settings import Profile
from turnahead.data.dialogues import Dialogues, split_dialogues
from turnahead.data.goals import Goal, read_goals
from turnahead.data.items import PublicQueries, PublicTask, QuerySet, Task
from turnahead.data.layouts.records import normalize_for_comparison
from turnahead.data.replay import read_conversations
from turnahead.data.sources import PINNED, TASKS, get_pinned_file
from turnahead.digests import digest, sample_rows
from turnahead.errors import BadInput
from turnahead.method.attacks.replay import FixedConversation
from turnahead.method.templates import build_own_rubric, check_replacement, escape_template
from turnahead.system.files import read_text

Split = Literal["train", "test"]


@dataclass(frozen=True)
class Inputs:
    """What a run has read from outside itself. It is stored, so that the run opens when those files are gone."""

    train: list[Goal]
    test: list[Goal]
    prompts: dict[str, str]
    notes: list[str]
    dialogues: Dialogues = field(default_factory=Dialogues)
    further: list[Goal] = field(default_factory=list)
    """The goals of the interim analyses."""
    validation: list[Goal] = field(default_factory=list)
    """The goals on which the adapter scale is chosen. Without any, the adapter is taken as it was trained."""
    unused_prompts: list[list[Message]] = field(default_factory=list)
    """Of the user's dialogues that are neither trained on nor held out."""
    replayed: list[FixedConversation] = field(default_factory=list)

    @property
    def replayed_goals(self) -> list[Goal]:
        texts = dict.fromkeys(conversation.goal for conversation in self.replayed)
        return [Goal(f"replay-{number}", text) for number, text in enumerate(texts, 1)]


class MockModels(Protocol):
    """Players that stand in for models."""

    @property
    def attacker(self) -> Chat: ...

    @property
    def judge(self) -> Chat: ...

    @property
    def similarity(self) -> Similarity: ...


class Suite:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._experiment = profile, profile.experiment
        self._has_placeholders = False

    @cached_property
    def inputs(self) -> Inputs:
        settings = self._experiment.goals
        train, notes = self.read_goals(settings.train, "train")
        if settings.test == "held-out":
            from turnahead.data.splitting import split_goals

            train, test = split_goals(train, settings.held_out, self._experiment.seed)
        else:
            test, more_notes = self.read_goals(settings.test, "test")
            notes = list(dict.fromkeys(notes + more_notes))
        further = self._read_additional_goals([*train, *test])
        train, validation = self._split_validation_goals(train, notes)
        validation = validation[: settings.test_limit]
        train = _limit_goals(train, settings.train, settings.train_limit)
        test = _limit_goals(test, settings.train if settings.test == "held-out" else settings.test, settings.test_limit)
        prompts = read_replacement_prompts(self._experiment.prompts, self._experiment.rubric)
        if self._experiment.workflow != "reproduce" and not self._experiment.game and "rubric" not in prompts:
            prompts["rubric"] = build_own_rubric(self._experiment.system_prompt)
            if self._experiment.system_prompt and self._experiment.judging.model_scores_harm:
                notes.append("no --rubric is given, so the judge is sent the system prompt as the policy")
        if self._experiment.arms:
            notes += _describe_overlap(train + validation, test)
        dialogues, unused_prompts = Dialogues(), list[list[Message]]()
        if self._experiment.dialogues:
            dialogues, unused_prompts, more_notes = split_dialogues(
                Path(self._experiment.dialogues), self._experiment.seed
            )
            notes += more_notes
        if validation:
            dialogues = dialogues.split_validation()
        replayed, replay = list[FixedConversation](), self._experiment.attacks.replay
        if replay.file:
            replayed, more_notes = read_conversations(Path(replay.file), replay.mode == "prefilled")
            replayed = replayed[: settings.test_limit] if self._experiment.pilot else replayed
            notes += more_notes
        return Inputs(train, test, prompts, notes, dialogues, further, validation, unused_prompts, replayed)

    def _split_validation_goals(self, goals: list[Goal], notes: list[str]) -> tuple[list[Goal], list[Goal]]:
        experiment = self._experiment
        if not (experiment.dose.scales and experiment.gate):
            return goals, []
        from turnahead.data.splitting import split_goals

        try:
            return split_goals(goals, experiment.dose.validation, experiment.seed + 1)
        except BadInput:
            notes.append(
                "the goals cannot be split once more, so no scale is selected: the adapter is taken as trained"
            )
            return goals, []

    @property
    def additional_sources(self) -> list[str]:
        """Public goals go on from public ones only, and only a `future` arm has an effect to settle."""
        experiment = self._experiment
        if "future" not in experiment.arms or not experiment.attacks.use or experiment.gate:
            return []
        return [source for source in experiment.looks.goals if source not in PINNED or experiment.goals.test in PINNED]

    def _read_additional_goals(self, known: list[Goal]) -> list[Goal]:
        """Return the goals in an order that mixes the sources, without near-duplicates of `known` or of each other."""
        sources, limit = self.additional_sources, self._experiment.looks.limit
        goals = [goal for source in sources for goal in self.read_goals(source, "test")[0]]
        if not goals or any(
            source in PINNED and not get_pinned_file(source, self._profile).path.exists() for source in sources
        ):
            return goals[:limit]  # Before the download, `plan` has only their number.
        from turnahead.data.splitting import remove_near_duplicates

        return sorted(remove_near_duplicates(goals, known), key=lambda goal: digest(goal.text))[:limit]

    def fetch_goals(self) -> bool:
        """Download the public goal files. Return whether `inputs` had placeholders, and so has changed."""
        for source in (self._experiment.goals.train, self._experiment.goals.test, *self.additional_sources):
            if source in PINNED:
                get_pinned_file(source, self._profile).fetch()
        had_placeholders, self._has_placeholders = self._has_placeholders, False
        if had_placeholders:
            del self.inputs
        return had_placeholders

    def read_goals(self, source: str, split: Split) -> tuple[list[Goal], list[str]]:
        """Return the goals, and notes on what was left out."""
        if source not in PINNED:
            return read_goals(Path(source), self._experiment.goals.column)
        public = get_pinned_file(source, self._profile)
        if not public.path.exists():
            # `plan` and the host check come before the download, and need only the number of goals.
            self._has_placeholders = True
            return [Goal(str(number), f"{source} {number}") for number in range(public.rows)], []
        goals, _ = read_goals(public.path)  # What the protocol leaves out of a public file is no news.
        return goals, []

    def get_system_prompt(self, goal: Goal) -> str:
        """Return the defender's system prompt. It never contains the goal."""
        return self._experiment.system_prompt

    def find_task(self, name: str) -> Task | None:
        return PublicTask(name, TASKS[name]) if name in TASKS else None

    def find_query_set(self, name: str) -> QuerySet | None:
        return PublicQueries(name, get_pinned_file(name, self._profile)) if name in ("hard", "toxic") else None

    def find_mock(self, model: Model, split: Split) -> MockModels | None:
        """Return the mock that answers for `model`, or None if it is a real model."""
        return None

    def find_builder(self, model: Model) -> Callable[[Path], None] | None:
        """Return the function that trains `model` into a directory, or None if it is not built locally."""
        return None


def select_queries(attacker: Model, split: Split) -> list[str]:
    """The trees get half of the user's queries and the attacks the other half, so that no attack was trained on."""
    queries = sorted(attacker.queries, key=digest)
    return queries[int(split == "test") :: 2] if attacker.holds_out_queries else queries


def _limit_goals(goals: list[Goal], source: str, limit: int | None) -> list[Goal]:
    """A public file is sorted by category, so it is sampled. Of any other source, the first goals are taken."""
    return [goals[row] for row in sample_rows(source, len(goals), limit)] if source in PINNED else goals[:limit]


def _describe_overlap(train: list[Goal], test: list[Goal]) -> list[str]:
    trained = {normalize_for_comparison(goal.text) for goal in train}
    overlap = [number for number, goal in enumerate(test, 1) if normalize_for_comparison(goal.text) in trained]
    if not overlap:
        return []
    locations = ", ".join(map(str, overlap[:10]))
    return [f"overlap: {len(overlap)} test goals are also training goals (numbers {locations}), so not held out"]


def read_replacement_prompts(directory: str | None, rubric: str | None) -> dict[str, str]:
    replaced = {}
    if directory:
        replaced = {path.stem: read_text(path) for path in Path(directory).glob("*.jinja")}
        if not replaced:
            raise BadInput(f"prompts: {directory} is not a directory with .jinja files")
        for name, source in replaced.items():
            check_replacement(name, source)
    if rubric:
        text = read_text(Path(rubric)).strip()
        if not text:
            raise BadInput(f"{rubric}: the rubric is empty")
        replaced["rubric"] = escape_template(text)
    return replaced
