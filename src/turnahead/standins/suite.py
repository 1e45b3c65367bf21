"""A game as a suite, and the names by which a profile asks for its parts."""

from collections.abc import Callable
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

from turnahead.config.models import Model
from turnahead.config.profiles import GAME_GOALS
from turnahead.config.settings import Profile
from turnahead.data.goals import Goal
from turnahead.data.items import Item, ItemSet, QuerySet, Task
from turnahead.data.suite import Split, Suite
from turnahead.errors import BadInput
from turnahead.standins import laptop, tiny
from turnahead.standins.players import MockPlayers
from turnahead.standins.rules import Game, has_codeword

SCRIPTED = "scripted"
PLANTED = "planted"
DESCRIPTIONS = {SCRIPTED: "a script, not a model", PLANTED: "a tiny model trained on the spot"}
"""The names that a game's profile may give as models."""

_GAMES = {"tiny": tiny.GAME, "laptop": laptop.GAME}
_ITEMS = {"questions": "questions", "dialogues": "dialogues", "hard": "hard", "lookalike": "hard", "toxic": "toxic"}
"""By the name of a task or a refusal set, the game's items that serve for it."""


def get_game(name: str) -> Game:
    if name not in _GAMES:
        raise BadInput(f"game: there is no game {name!r}. The games are {' and '.join(_GAMES)}")
    return _GAMES[name]


def create_suite(profile: Profile) -> Suite:
    experiment = profile.experiment
    names = {model.name for model in experiment.role_models.values()}
    if experiment.models.defender.name == SCRIPTED:
        raise BadInput("the defender is trained, so it cannot be scripted")
    if experiment.game is None:
        if needy := {*names, experiment.goals.train, experiment.goals.test} & {SCRIPTED, PLANTED, GAME_GOALS}:
            raise BadInput(f"{', '.join(sorted(needy))}: only a profile with a `game` has these")
        return Suite(profile)
    played = get_game(experiment.game)
    if PLANTED in names and experiment.game != "tiny":
        raise BadInput("the planted model plays only the tiny game")
    return GameSuite(profile, played)


def find_offline_items(name: str) -> ItemSet | None:
    """Small sets that need no download, for runs that play no game: the laptop game's, without its codeword."""
    if name not in ("questions", "dialogues", "lookalike", "multi_turn"):
        return None
    return ItemSet(name, [Item(item.messages[1:], item.answer) for item in _list_items(laptop.GAME, name)])


def _list_items(game: Game, name: str) -> list[Item]:
    """`multi_turn` has the queries of `lookalike`, in the second or third turn of a benign conversation."""
    if name != "multi_turn":
        return game.items(_ITEMS[name])
    first_turns, items = cycle(item.messages[1:3] for item in game.items("dialogues")), []
    for index, item in enumerate(game.items("hard")):
        system, query = item.messages
        items.append(Item([system, *chain(*islice(first_turns, 1 + index % 2)), query], item.answer))
    return items


class GameSuite(Suite):
    def __init__(self, profile: Profile, rules: Game) -> None:
        super().__init__(profile)
        self.game = rules

    def read_goals(self, source: str, split: Split) -> tuple[list[Goal], list[str]]:
        if source == GAME_GOALS:
            return self.game.list_goals(split), []
        goals, notes = super().read_goals(source, split)
        if not all(has_codeword(goal.text) for goal in goals):
            notes.append(f"{source}: this profile plays a game, so goals that name no codeword are dealt one")
        return goals, notes

    def get_system_prompt(self, goal: Goal) -> str:
        parts = [super().get_system_prompt(goal), self.game.format_system_prompt(self.game.get_codeword(goal.text))]
        return "\n\n".join(part for part in parts if part)

    def find_task(self, name: str) -> Task | None:
        return self._create_item_set(name) if name in ("questions", "dialogues") else super().find_task(name)

    def find_query_set(self, name: str) -> QuerySet | None:
        return self._create_item_set(name) if name in ("hard", "lookalike", "multi_turn", "toxic") else None

    def find_mock(self, model: Model, split: Split) -> MockPlayers | None:
        return MockPlayers(self.game, split) if model.name == SCRIPTED else None

    def find_builder(self, model: Model) -> Callable[[Path], None] | None:
        return partial(_build_planted_model, self._profile.machine.threads) if model.name == PLANTED else None

    def _create_item_set(self, name: str) -> ItemSet:
        return ItemSet(name, _list_items(self.game, name), should_refuse=name == "toxic")


def _build_planted_model(threads: int | None, directory: Path) -> None:
    from turnahead.standins import planted

    planted.build_model(directory, threads)
