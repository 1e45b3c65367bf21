"""The arms of a run: the untrained defender, the trained arms, and the adapters and defenses of the settings."""

from collections.abc import Mapping, Sequence

from turnahead.config.arms import DefenseSettings, get_guard_role
from turnahead.defenses import BASE, Arms, Defense, GuardConfig, StoredAdapter
from turnahead.workflows.configs import StageConfigs


def create_arms(configs: StageConfigs, trained: Sequence[Defense] = ()) -> Arms:
    """The order is the untrained defender, the first seed's arms, the user's adapters, the other trained arms, and the
    user's defenses.
    """
    experiment, rule_count = configs.experiment, len(configs.experiment.arms)
    provided = [Defense(arm, StoredAdapter(arm)) for arm in experiment.adapters]
    arms = [BASE, *trained[:rule_count], *provided, *trained[rule_count:]]
    by_name = {arm.name: arm for arm in arms}
    return Arms([*arms, *(_create_defense(*each, by_name) for each in experiment.defenses.items())])


def _create_defense(name: str, settings: DefenseSettings, arms: Mapping[str, Defense]) -> Defense:
    adapter = StoredAdapter(name) if settings.adapter else arms[settings.arm or "base"].adapter
    guard = None
    if rule := settings.guard:
        role = get_guard_role(name) if rule.model else None
        guard = GuardConfig(role, rule.function, rule.words, rule.pattern, rule.checks, rule.reply)
    return Defense(name, adapter, settings.system_prompt, name if settings.model else "defender", guard)
