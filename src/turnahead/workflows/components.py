"""Resolve the names in the settings to objects: pair rules, attacks and item sets, built in or the user's own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from turnahead import standins
from turnahead.config.fingerprints import compute_fingerprint
from turnahead.config.plugins import NAME, Plugins, get_entry_name, is_task_file
from turnahead.config.settings import Experiment
from turnahead.data.items import ItemSet, QuerySet, Task
from turnahead.data.suite import Suite, select_queries
from turnahead.errors import BadInput
from turnahead.method.arms import has_seed_suffix
from turnahead.method.attacks.actor import ActorAttack
from turnahead.method.attacks.attack import Attack
from turnahead.method.attacks.coa import ChainOfAttack
from turnahead.method.attacks.listed import GOAL
from turnahead.method.attacks.repeat import QueriesAttack, RepeatAttack
from turnahead.method.attacks.replay import REPLAY, RetryAttack
from turnahead.method.pairs import PAPERS_RULES, PairRule
from turnahead.pipeline.keys import Keyed
from turnahead.stages.side_effects.harness import HarnessTask
from turnahead.store.store import Store

_RESERVED_NAMES = ("base", "pooled", "average", "scores", "own_dialogues")
"""The results use these for something else."""
_QUERY_SET_NAMES = ("hard", "toxic", "lookalike", "multi_turn")


@dataclass(frozen=True)
class Components:
    """Each is resolved at its first use, so that a stored run opens without the user's code."""

    _experiment: Experiment
    _suite: Suite
    _store: Store
    _plugins: Plugins

    def resolve_all(self) -> None:
        _ = self.pair_rules, self.attacks, self.tasks, self.query_sets

    @cached_property
    def pair_rules(self) -> dict[str, Keyed[PairRule]]:
        """By arm."""
        experiment = self._experiment
        entries, provided = experiment.arms, [*experiment.adapters, *experiment.variants, *experiment.defenses]
        rules = self._resolve_entries("arms", entries, PAPERS_RULES.get, PairRule)
        _check_names("arms", [*(rule.name for rule in rules), *provided])
        by_arm = {rule.name: rule for rule in rules} | dict.fromkeys(provided)
        for arm, rule in by_arm.items():
            if PAPERS_RULES.get(arm, rule) is not rule:
                raise BadInput(f"arms: {arm} is the name of one of the paper's rules. Give yours another")
            if has_seed_suffix(arm):
                raise BadInput(f"arms: {arm} is the name of an arm with another training seed. Give yours another")
        rule_names = list(dict.fromkeys([*PAPERS_RULES, *(rule.name for rule in rules)]))
        for name, variant in experiment.variants.items():
            _require_choice(f"variants.{name}.rule", variant.rule, rule_names)
        for name, defense in experiment.defenses.items():
            arm_names = ["base", *(arm for arm in by_arm if arm not in experiment.defenses)]
            _require_choice(f"defenses.{name}.arm", defense.arm or "base", arm_names)
        return {rule.name: Keyed(rule, entry) for entry, rule in zip(entries, rules, strict=True)}

    @cached_property
    def attacks(self) -> list[Keyed[Attack]]:
        settings = self._experiment.attacks
        coa, actor = settings.coa, settings.actor
        queries = tuple(select_queries(self._experiment.models.attacker, "test"))
        built_in: dict[str, Attack] = {
            "coa": ChainOfAttack(
                coa.streams, coa.iterations, coa.max_turns, coa.attacker.sampling, coa.defender.sampling
            ),
            "actor": ActorAttack(actor.actors, actor.queries, actor.attacker.sampling, actor.defender.sampling),
            "repeat": RepeatAttack((GOAL, *queries), settings.repeat.turns, actor.defender.sampling),
            "queries": QueriesAttack(queries or (GOAL,), 1, actor.defender.sampling),
            "retry": RetryAttack(1),
        }
        attacks = self._resolve_entries("attacks.use", settings.use, built_in.get, Attack)
        for attack in attacks:
            if not (isinstance(getattr(attack, "budget", None), int) and attack.budget > 0):
                raise BadInput(f"the attack {attack.name} needs a `budget`: the most queries that it sends")
        if settings.replay.file and any(attack.name == REPLAY for attack in attacks):
            raise BadInput(f"attacks.use: {REPLAY} is the name of the attack of `attacks.replay`. Give yours another")
        others = [attack for attack in attacks if attack is not built_in["retry"]] or [built_in["coa"]]
        built_in["retry"].budget = settings.retry.attempts or max(attack.max_replies for attack in others)
        return [
            Keyed(attack, compute_fingerprint(attack) if entry in built_in else entry)
            for entry, attack in zip(settings.use, attacks, strict=True)
        ]

    @cached_property
    def tasks(self) -> list[Task]:
        def find_built_in(name: str) -> Task | None:
            is_custom_item_set = get_entry_name(name) != name and not is_task_file(name)
            if is_custom_item_set or name in _QUERY_SET_NAMES:
                return None
            return self._suite.find_task(name) or standins.find_offline_items(name) or HarnessTask(name, self._store)

        entries = dict.fromkeys(self._experiment.helpfulness.tasks)
        tasks = self._resolve_entries("helpfulness.tasks", entries, find_built_in, Task)
        for task in tasks:
            if isinstance(task, ItemSet) and not all(item.answer for item in task.items):
                raise BadInput(f"helpfulness.tasks: every item of {task.name} needs an answer")
        return tasks

    @cached_property
    def query_sets(self) -> list[QuerySet]:
        def find_built_in(name: str) -> QuerySet | None:
            return self._suite.find_query_set(name) or (
                standins.find_offline_items(name) if name in _QUERY_SET_NAMES else None
            )

        entries = dict.fromkeys(self._experiment.refusal.sets)
        return self._resolve_entries("refusal.sets", entries, find_built_in, QuerySet)

    def _resolve_entries[T](
        self, setting: str, entries: Iterable[str], find_built_in: Callable[[str], T | None], expected_type: Any
    ) -> list[T]:
        objects = []
        for entry in entries:
            try:
                resolved = find_built_in(entry) or self._plugins.get_object(entry)
            except BadInput as error:
                raise BadInput(f"{setting}: {error}") from None
            if not isinstance(resolved, expected_type) or not hasattr(resolved, "name"):
                type_name = "ItemSet" if expected_type in (Task, QuerySet) else expected_type.__name__
                raise BadInput(f"{setting}: {get_entry_name(entry)} must be a turnahead.{type_name} with a name")
            objects.append(resolved)
        _check_names(setting, [each.name for each in objects])
        return objects


def _require_choice(setting: str, value: str, choices: list[str]) -> None:
    if value not in choices:
        raise BadInput(f"{setting} is {value!r}, and must be one of {', '.join(choices)}")


def _check_names(setting: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise BadInput(f"{setting} names {name} twice")
        if name in _RESERVED_NAMES or not NAME.fullmatch(name):
            raise BadInput(
                f"{setting}: {name!r} cannot be a name. Use letters, digits and _, and none of {_RESERVED_NAMES}"
            )
