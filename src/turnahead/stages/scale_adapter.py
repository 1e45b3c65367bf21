"""Store copies of an adapter whose weights are multiplied by several scales."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from turnahead.defenses import BASE, AdapterArtifact, Arms, Defense, StoredAdapter
from turnahead.digests import digest_file
from turnahead.errors import StageFailed
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import Artifact, SingleStage
from turnahead.store import records
from turnahead.system.log import get_logger

logger = get_logger(__name__)


class Scales(Artifact[list[float]]):
    def __init__(self, values: Sequence[float]) -> None:
        super().__init__()
        self._values, self.max_count = list(values), len(values)

    def read_value(self, context: RunContext) -> list[float]:
        return self._values


class ScaleAdapter(SingleStage[None, dict[float, str]]):
    """Its output is the digest of the adapter at each scale."""

    name = "dose"

    def __init__(self, adapter: AdapterArtifact, scales: Scales) -> None:
        super().__init__(None, adapter, scales)
        self._adapter, self.scales = adapter, scales

    def read_value(self, context: RunContext) -> dict[float, str]:
        stored = records.load_record(self._get_record_path(context))
        if stored is None or not all(context.store.find_adapter(adapter_digest) for _, adapter_digest in stored):
            raise StageFailed("no scaled adapters with these settings: run the dose stage first")
        return dict(stored)

    def run(self, context: RunContext) -> None:
        if self.is_available(context):
            return
        scales = self.scales.load(context)
        if scales:
            logger.info(f"dose: evaluating the adapter at the scales {', '.join(f'{scale:g}' for scale in scales)}")
        records.save_record(
            self._get_record_path(context), [(scale, self._store_copy(context, scale)) for scale in scales]
        )

    def _get_record_path(self, context: RunContext) -> Path:
        return context.store.directory / self.name / f"{self.get_cache_key(context)}.json"

    def _store_copy(self, context: RunContext, scale: float) -> str:
        from turnahead.training.scaling import write_scaled

        adapter = self._adapter.load(context)
        if scale == 1:
            return adapter.name
        with tempfile.TemporaryDirectory(dir=context.store.directory, prefix=".") as temporary_directory:
            weights = write_scaled(adapter, scale, Path(temporary_directory))
            return context.store.store_adapter(digest_file(weights)[:24], list(weights.parent.iterdir())).name


class ScaledArms(Arms):
    """The untrained defender and one arm for each scale; no arm if there is no scale."""

    def __init__(self, adapters: ScaleAdapter) -> None:
        super().__init__([])
        self.inputs, self.adapters = [adapters], adapters

    def read_value(self, context: RunContext) -> list[Defense]:
        digests = {get_arm_name(scale): each for scale, each in self.adapters.load(context).items()}
        return [BASE, *(Defense(arm, StoredAdapter(arm, each)) for arm, each in digests.items())] if digests else []

    def get_count(self, context: RunContext) -> int:
        return len(self.load(context)) if self.is_available(context) else 1 + self.adapters.scales.max_count


def get_arm_name(scale: float) -> str:
    return f"scale_{round(1000 * scale)}"
