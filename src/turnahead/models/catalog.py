"""Who plays each role, where its weights are, and the identity by which its results are known."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from turnahead.config.models import Model
from turnahead.config.profiles import ADAPTER_CONFIG
from turnahead.config.settings import Profile
from turnahead.data import hub
from turnahead.data.suite import MockModels, Split, Suite
from turnahead.digests import digest, digest_file
from turnahead.errors import BadInput
from turnahead.formats import Format
from turnahead.store import records
from turnahead.store.store import Store
from turnahead.system import host
from turnahead.system.files import read_text
from turnahead.system.log import get_logger

logger = get_logger(__name__)

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".txt", ".model")


class ModelCatalog:
    """A role is `attacker`, `defender`, `judge`, `eval_judge` or `similarity`, or one that a defense adds."""

    def __init__(self, profile: Profile, store: Store, suite: Suite, reads_verbatim: bool = False) -> None:
        """With `reads_verbatim`, no reasoning is removed from the content of a served defender."""
        experiment = profile.experiment
        self._models, self._game, self._machine = experiment.role_models, experiment.game, profile.machine
        self._defender_roles = {"defender", *experiment.defenses}
        self._reads_verbatim = reads_verbatim
        self._store, self._suite = store, suite
        self._formats: dict[Model, Format] = {}

    def get_model(self, role: str) -> Model:
        return self._models[role]

    def list_chat_roles(self) -> list[str]:
        return [role for role in self._models if role != "similarity"]

    def is_defender(self, role: str) -> bool:
        """Return whether the role's model is attacked."""
        return role in self._defender_roles

    def get_mock(self, role: str, split: Split) -> MockModels | None:
        return self._suite.find_mock(self.get_model(role), split)

    def is_mocked(self, role: str) -> bool:
        model = self.get_model(role)
        return model.has_weights and self._suite.find_mock(model, "train") is not None

    def is_real_model(self, role: str) -> bool:
        """Return whether a model plays the role, here or on a server, and not a script, a function or a list."""
        return self.get_model(role).has_weights and not self.is_mocked(role)

    def is_built_locally(self, model: Model) -> bool:
        return self._suite.find_builder(model) is not None

    def runs_locally(self, role: str) -> bool:
        """Return whether this machine needs the role's weights to answer for it."""
        return self.is_real_model(role) and role not in self._machine.endpoints

    def list_served_models(self, roles: Iterable[str]) -> dict[Model, list[str]]:
        """Return the models that need a vLLM server of the kit's, each with those of `roles` that it plays."""
        result: dict[Model, list[str]] = {}
        for role in dict.fromkeys(roles) if self._machine.backend == "vllm" else ():
            if role != "similarity" and self.runs_locally(role):
                result.setdefault(self.get_model(role), []).append(role)
        return result

    def get_directory(self, model: Model) -> Path:
        if self.is_built_locally(model):
            return self._store.directory / "models" / model.name
        merged = self._get_merged_directory(self.get_pin(model))
        return merged if merged.exists() else self._get_source_directory(model)

    def get_verified_directory(self, model: Model) -> Path:
        """Return the directory of the very weights that the run used. They are downloaded again if they are gone."""
        pin = self.get_pin(model)
        if pin is None:
            raise BadInput(f"{model.name} was only served to this run, so its weights are not here")
        if not self._get_merged_directory(pin).exists():
            self.fetch_models([model])
        if self.get_pin(model) != pin:
            raise BadInput(f"{model.name} has changed since this run, so its adapter no longer fits it")
        return self.get_directory(model)

    def get_base_name(self, model: Model) -> str:
        """Return the base model of an adapter that is trained on `model`."""
        merged = self._get_merged_directory(self.get_pin(model))
        return str(merged) if merged.exists() else model.name

    def _get_merged_directory(self, pin: str | None) -> Path:
        return self._store.directory / "models" / f"merged-{pin}"

    def _get_source_directory(self, model: Model) -> Path:
        if _is_directory(model):
            return Path(model.name)
        return hub.get_model_directory(model.name, self._get_revision(model))

    def detect_format(self, model: Model) -> Format:
        """Read the format from the model's chat template, which must be on this host."""
        from turnahead.engine.tokens import ChatTokenizer

        if model not in self._formats:
            self._formats[model] = ChatTokenizer(self.get_directory(model), model).format
        return self._formats[model]

    def get_served_format(self, role: str) -> Format:
        """Return the format of a model on an external server. Only a trained defender's template is available."""
        model = self.get_model(role)
        if self.is_defender(role):
            if self._reads_verbatim and model.reasoning == "none":
                return Format(is_verbatim=True)
            return self.detect_format(model) if self.get_pin(model) else Format.from_setting(model.reasoning)
        return Format(starts_with="either") if model.reasoning == "none" else Format.from_setting(model.reasoning)

    def get_pin(self, model: Model) -> str | None:
        """Return the commit, or the digest of the files, that the model's name stands for in this run."""
        return self._store.pins.get(get_pin_name(model))

    def identify_weights(self, model: Model) -> str:
        """Return the identity of a model's weights: a directory is known by its contents, not its place."""
        name = "" if _is_directory(model) else model.name
        usage = {key: value for key, value in model.key.items() if key not in ("name", "revision")}
        return digest(name, self.get_pin(model), usage)

    def get_identity(self, role: str) -> str:
        changed = {
            name: value
            for name, value in self.get_output_options(role).items()
            if self._store.pins.get(get_first_value_pin(name), digest(value)) != digest(value)
        }
        return digest(self._identify_model(role), changed) if changed else self._identify_model(role)

    def get_output_options(self, role: str) -> dict[str, object]:
        """Return the machine settings that change the role's replies. Each enters its identity once it is changed."""
        options: dict[str, object] = {}
        is_served_here = bool(self.list_served_models([role]))
        if is_served_here:
            options["vllm_options"] = list(self._machine.vllm_options)
        if not self.is_defender(role) and (is_served_here or role in self._machine.endpoints):
            options["json_schemas"] = self._machine.json_schemas
        return options

    def _identify_model(self, role: str) -> str:
        model = self.get_model(role)
        if self.is_mocked(role):
            return digest(model.name, self._game)
        if self.runs_locally(role):
            return self.identify_weights(model)
        # An outside server's weights cannot be seen from here: they are known by what the settings say.
        changes = self._store.pins.get(get_generation_pin(model), "0")
        return digest(model) if changes == "0" else digest(model, changes)

    def fetch_models(self, models: Iterable[Model]) -> None:
        """Download, read or build each model, and pin it."""
        distinct = list(dict.fromkeys(models))
        missing = sum(
            hub.get_missing_gib(model.name, self._get_revision(model)) for model in self._select_hub_models(distinct)
        )
        host.require_disk(host.get_hub_cache_directory(), missing, "the download of the models")
        for model in distinct:
            if self.is_built_locally(model):
                pin = self._build_model(model)
            else:
                pin = self._fetch_model(model)
                source = Path(model.name) if _is_directory(model) else hub.get_model_directory(model.name, pin)
                if (source / ADAPTER_CONFIG).exists():
                    pin = self._merge_adapter_model(source, pin)
            self._store.pins[get_pin_name(model)] = pin

    def list_names(self) -> list[str]:
        """Return the names of the models, and of the base models of those that are adapters in a directory."""
        models = list(self._models.values())
        directories = [Path(model.name) for model in models if _is_directory(model)]
        adapters = [
            directory
            for directory in directories
            if (directory / ADAPTER_CONFIG).exists() and not _contains_model(directory)
        ]
        return [model.name for model in (*models, *map(_read_base_model, adapters))]

    def _fetch_model(self, model: Model) -> str:
        if _is_directory(model):
            return self._digest_directory(Path(model.name))
        return hub.fetch_model(model.name, self._get_revision(model))

    def _merge_adapter_model(self, adapter: Path, pin: str) -> str:
        """Put the adapter and its base into the run directory as one model, and give its pin."""
        base_directory = adapter
        if not _contains_model(adapter):
            base = _read_base_model(adapter)
            self.fetch_models([base])
            base_directory, pin = self.get_directory(base), digest(pin, self.get_pin(base))
        directory = self._get_merged_directory(pin)
        if not records.read_checksums(directory, self._store.verify):
            from turnahead.engine.merging import merge_adapter

            logger.info(f"prepare: merging the adapter in {adapter} into its base model")
            with tempfile.TemporaryDirectory(dir=self._store.directory) as temporary_directory:
                merge_adapter(base_directory, adapter, Path(temporary_directory))
                records.copy_files(list(Path(temporary_directory).iterdir()), directory)
        return pin

    def list_missing(self, models: Iterable[Model]) -> list[str]:
        """Return the names of the models that are not in the cache. It needs no network."""
        missing = set()
        for model in self._select_hub_models(models):
            config = hub.find_cached_file(model.name, self._get_revision(model), "config.json")
            if config is None or not _contains_model(config.parent):
                missing.add(model.name)
        return sorted(missing)

    def _select_hub_models(self, models: Iterable[Model]) -> list[Model]:
        return [model for model in models if not (self.is_built_locally(model) or _is_directory(model))]

    def _get_revision(self, model: Model) -> str | None:
        return self.get_pin(model) or model.revision

    def _build_model(self, model: Model) -> str:
        build, directory = self._suite.find_builder(model), self.get_directory(model)
        assert build is not None
        listing = records.read_checksums(directory)
        if listing is None:
            logger.info(f"prepare: training the {model.name} model")
            with tempfile.TemporaryDirectory() as temporary_directory:
                build(Path(temporary_directory))
                listing = records.copy_files(list(Path(temporary_directory).iterdir()), directory)
        return listing["model.safetensors"]

    def _digest_directory(self, directory: Path) -> str:
        """Return the digest of a model's directory, read again only when a file's size or time has changed."""
        if not (_contains_model(directory) or (directory / ADAPTER_CONFIG).exists()):
            raise BadInput(f"{directory} does not hold a model: expected config.json and its weights")
        files = sorted(file for file in directory.iterdir() if file.suffix in _MODEL_FILES)
        state = "files@" + digest(str(directory), [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files])
        if state not in self._store.pins:
            self._store.pins[state] = digest({file.name: digest_file(file) for file in files})
        return self._store.pins[state]


def get_pin_name(model: Model) -> str:
    return f"{model.name}@{model.revision or ''}"


def get_first_value_pin(option: str) -> str:
    return f"first {option}"


def get_generation_pin(model: Model) -> str:
    """Return the pin of a served model's or a `Chat`'s generation."""
    return f"changes of {digest(model)}"


def _read_base_model(adapter: Path) -> Model:
    try:
        config = json.loads(read_text(adapter / ADAPTER_CONFIG))
        name = Path(config["base_model_name_or_path"])
    except ValueError, LookupError, TypeError:
        raise BadInput(f"{adapter / ADAPTER_CONFIG} must name its base model in base_model_name_or_path") from None
    if name.is_dir() and name.samefile(adapter):
        raise BadInput(f"the adapter in {adapter} names itself as its base model")
    if name.is_absolute() or name.is_dir():
        return Model(name=str(name.absolute()))
    return Model(name=name.as_posix(), revision=config.get("revision"))


def _is_directory(model: Model) -> bool:
    return Path(model.name).is_absolute()


def _contains_model(directory: Path) -> bool:
    return (directory / "config.json").exists() and any(
        f.suffix in (".safetensors", ".bin") for f in directory.iterdir()
    )
