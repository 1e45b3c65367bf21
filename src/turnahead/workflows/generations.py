"""Decide which stored calls may be reused for a model or an object whose identity cannot be read.

Each has a generation number among the pins, which is part of its keys. A command that increments it repeats those
calls, and the calls of earlier generations stay in the journal.
"""

from turnahead.config.fingerprints import has_unreadable_state
from turnahead.config.plugins import get_entry_name
from turnahead.models.catalog import get_generation_pin
from turnahead.pipeline.context import GENERATION_PIN_PREFIX
from turnahead.store import migrations, records
from turnahead.store.store import Store
from turnahead.workflows.definition import RunDefinition


def list_unidentified(run: RunDefinition) -> dict[str, str]:
    """Return, by generation pin, the name of everything that may have changed without any setting showing it."""
    experiment, names = run.experiment, {}
    chats = {model.chat: model for model in experiment.role_models.values() if model.chat}
    defender, tests_own_model = experiment.models.defender, experiment.workflow != "reproduce"
    if tests_own_model and ("defender" in run.machine.endpoints or defender.chat) and not defender.revision:
        names[get_generation_pin(defender)] = "the defender"
    for name, defense in experiment.defenses.items():
        if defense.model and (name in run.machine.endpoints or defense.model.chat) and not defense.model.revision:
            names[get_generation_pin(defense.model)] = f"the model of {name}"
    # A judge may read a file or call a service. Its stored scores must not pass a user's own model.
    judges = (experiment.judging.function, experiment.models.eval_judge.chat) if tests_own_model else ()
    for token, plugin in run.context.plugins.list_objects().items():
        model = chats.get(token)
        is_versioned = getattr(plugin, "version", None) is not None or (model and model.revision)
        if not is_versioned and (token in judges or has_unreadable_state(plugin)):
            names.setdefault(
                get_generation_pin(model) if model else GENERATION_PIN_PREFIX + token, get_entry_name(token)
            )
    return names


def start_generation(run: RunDefinition) -> list[str]:
    """Increment the generations in memory, and return the names of what is called afresh. It is idempotent."""
    store = run.store
    if run.resume or not (store.directory / "journal").exists():
        return []
    stored_pins, unidentified = Store(store.directory).pins, list_unidentified(run)
    is_served_audit = run.experiment.audit and "defender" in run.machine.endpoints
    if is_served_audit and migrations.lacks_tool_calls(records.load_record(store.description)):
        unidentified[get_generation_pin(run.experiment.models.defender)] = "the defender"
    for pin in unidentified:
        store.pins[pin] = str(int(stored_pins.get(pin, "0")) + 1)
    return list(unidentified.values())
