"""The layout of a run's served models. It needs no download, and is refined by the models' configs after one."""

from collections.abc import Sequence
from dataclasses import replace

from turnahead.config.machine import Machine
from turnahead.config.models import Model
from turnahead.digests import digest
from turnahead.errors import StageFailed
from turnahead.models.catalog import ModelCatalog
from turnahead.models.vllm.architecture import Architecture
from turnahead.models.vllm.placement import Demand, Layout, place_models
from turnahead.system.gpus import Gpu


def get_model_key(model: Model) -> str:
    """One name may have two servers, such as with two contexts."""
    return digest(model)


def read_architecture(catalog: ModelCatalog, machine: Machine, model: Model) -> Architecture:
    try:
        architecture = Architecture.from_directory(catalog.get_directory(model), model.dtype)
    except StageFailed:  # The model is not downloaded yet.
        architecture = Architecture()
    return replace(architecture, weights_gib=machine.weights_gib.get(model.name, architecture.weights_gib))


def plan_layout(catalog: ModelCatalog, machine: Machine, roles: Sequence[str], gpus: Sequence[Gpu]) -> Layout:
    demands = {
        get_model_key(model): Demand.from_model(model, read_architecture(catalog, machine, model), model_roles)
        for model, model_roles in catalog.list_served_models(roles).items()
    }
    return place_models(demands, gpus, with_encoder="similarity" in roles and catalog.runs_locally("similarity"))
