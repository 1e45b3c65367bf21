"""Which settings enter a key. A setting that is added later must not orphan the runs stored without it."""

from typing import Any

from pydantic import BaseModel

_FORMAT_1 = {
    "Model": "name revision dtype reasoning reasoning_effort date context",
    "Models": "attacker defender judge eval_judge similarity",
    "SamplingSettings": "max_tokens temperature top_p",
    "Judging": "max_tokens temperature top_p attempts",
    "Goals": "train test train_limit test_limit held_out",
    "Trees": "turns candidates followups attacker defender",
    "Pairs": "chosen tokens harmless unhelpful",
    "Training": "learning_rate beta batch max_epochs max_steps likelihood batching lora_rank lora_alpha lora_targets",
    "Coa": "streams iterations max_turns attacker defender",
    "Actor": "actors queries attacker defender",
    "Attacks": "repeats coa actor",
    "Helpfulness": "tasks limit defender",
    "Refusal": "sets limit defender",
    "Gate": "margin",
    "Experiment": (
        "seed epsilon arms game system_prompt prompts rubric models goals judging "
        "trees pairs training attacks helpfulness refusal gate"
    ),
}
"""The fields that each class of settings had in format 1. They are in every key. Never add to this table."""


def select_key_fields(settings: BaseModel) -> dict[str, Any]:
    """Return the settings as JSON values, without the later ones that are at their default."""
    kind = type(settings)
    released = {name for base in kind.__mro__ for name in _FORMAT_1.get(base.__name__, "").split()}
    dumped = settings.model_dump(mode="json")
    fields = {}
    for name, value in settings:
        if name in released or value != kind.model_fields[name].get_default(call_default_factory=True):
            fields[name] = select_key_fields(value) if isinstance(value, BaseModel) else dumped[name]
    return fields
