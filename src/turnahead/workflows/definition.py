"""All that defines a run: its profile, its inputs and the user's objects. Workflows are built from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from turnahead import FORMAT, __version__, standins
from turnahead.config import profiles
from turnahead.config.machine import Machine
from turnahead.config.plugins import Plugins, get_entry_name
from turnahead.config.settings import Experiment, Profile
from turnahead.data.suite import Inputs, Suite
from turnahead.errors import BadInput
from turnahead.method.templates import Prompts
from turnahead.models.catalog import ModelCatalog
from turnahead.pipeline.context import RunContext
from turnahead.store import migrations, records
from turnahead.store.store import Store
from turnahead.system import host
from turnahead.workflows.components import Components


@dataclass(frozen=True)
class RunDefinition:
    profile: Profile
    """With a token in place of each of the user's objects."""
    suite: Suite
    context: RunContext
    components: Components
    resume: bool = False
    """Stored calls are reused for a model or an object whose identity cannot be read."""

    @classmethod
    def create(
        cls,
        profile: Profile,
        directory: Path,
        plugins: Plugins | None = None,
        verify: bool = True,
        resume: bool = False,
    ) -> Self:
        plugins, store = plugins or Plugins(), Store(directory, verify)
        run = cls._assemble(
            _add_implied_settings(profiles.map_plugin_entries(profile, plugins.get_token)), store, plugins
        )
        if any(rule.value.needs_every_followup for rule in run.components.pair_rules.values()):
            run = cls._assemble(profiles.apply_overrides(run.profile, {"trees.every_followup": True}), store, plugins)
        run.components.resolve_all()  # A wrong name is reported now, not after the training.
        return replace(run, resume=resume or host.is_requeued())

    @classmethod
    def open(cls, directory: Path, plugins: Plugins | None = None, verify: bool = True) -> Self:
        """Return a stored run, with the settings and inputs that it last ran with."""
        store, plugins = Store(directory, verify), plugins or Plugins()
        stored = records.load_record(store.description)
        if stored is None:
            raise BadInput(f"{directory} is not a run directory, or its run.json was changed: run its command again")
        plugins.references |= stored.get("references", {})
        experiment = migrations.drop_removed_settings(stored["profile"]["experiment"])
        run = cls._assemble(Profile.model_validate(stored["profile"] | {"experiment": experiment}), store, plugins)
        run.suite.inputs = TypeAdapter(Inputs).validate_python(stored["inputs"])
        return run

    def replace_settings(self, values: Mapping[str, Any], inputs: Inputs | None = None) -> Self:
        """Return the same run directory with other settings, and by default the same inputs."""
        plugins = self.context.plugins
        run = self._assemble(
            profiles.map_plugin_entries(profiles.apply_overrides(self.profile, values), plugins.get_token),
            self.store,
            plugins,
        )
        run.suite.inputs = inputs or self.suite.inputs
        return run

    @classmethod
    def _assemble(cls, profile: Profile, store: Store, plugins: Plugins) -> Self:
        suite, experiment = standins.create_suite(profile), profile.experiment
        # An audit judges all that a server's users would see.
        models = ModelCatalog(profile, store, suite, reads_verbatim=experiment.workflow == "audit")
        context = RunContext(store, models, profile.machine, plugins, experiment.pilot)
        return cls(profile, suite, context, Components(experiment, suite, store, plugins))

    @property
    def experiment(self) -> Experiment:
        return self.profile.experiment

    @property
    def machine(self) -> Machine:
        return self.profile.machine

    @property
    def store(self) -> Store:
        return self.context.store

    @cached_property
    def prompts(self) -> Prompts:
        stored = records.load_record(self.store.description)
        first_wording = migrations.select_first_wording(stored["inputs"]["prompts"]) if stored else {}
        return Prompts(first_wording | self.suite.inputs.prompts)

    def get_portable_profile(self) -> Profile:
        """Return the profile as another process can load it, with a reference in place of each token."""
        references = self.context.plugins.references

        def get_reference(entry: str) -> str:
            if get_entry_name(entry) != entry and entry not in references:
                raise BadInput(
                    f"{get_entry_name(entry)} was passed from Python, so no file can refer to it. Use module:name"
                )
            return references.get(entry, entry)

        return profiles.map_plugin_entries(self.profile, get_reference)

    def save(self) -> None:
        description = {
            "format": FORMAT,
            "release": __version__,
            "profile": self.profile.model_dump(mode="json"),
            # With every prompt, so that the run still opens when a later release rewords them.
            "inputs": replace(self.suite.inputs, prompts=self.prompts.sources),
            "references": self.context.plugins.references,
        }
        self.store.save_pins()
        records.save_record(self.store.description, description)


def _add_implied_settings(profile: Profile) -> Profile:
    """Return the profile with what every audit or hardening needs, whichever command or file describes it."""
    experiment, values = profile.experiment, dict[str, Any]()
    if experiment.workflow != "reproduce" and not experiment.game and experiment.judge_all_answers is None:
        values["judge_all_answers"] = True
    if experiment.models.judge.guard_format or experiment.models.eval_judge.guard_format:
        values["judging.side_effects"] = "rules"  # A guard model answers no other question.
    if experiment.audit and experiment.models.attacker.queries:
        values["models.attacker.holds_out_queries"] = False
        if {"repeat", "queries"}.isdisjoint(experiment.attacks.use):  # The published attacks only draw from the list.
            values["attacks.use"] = [*experiment.attacks.use, "queries"]
    return profiles.apply_overrides(profile, values) if values else profile
