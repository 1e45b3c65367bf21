"""Select the adapter's scale from its scores on the validation data. The test goals are not used."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from turnahead.defenses import AdapterArtifact, StoredAdapter
from turnahead.errors import StageFailed
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.keys import compute_key
from turnahead.pipeline.stage import Artifact, SingleStage
from turnahead.pipeline.workflow import AnyStage
from turnahead.results.scale_sweep import compute_scale_points, refine_scales, select_scale
from turnahead.results.schema import ArmScores, Results, ScalePoint, ScaleSweepResult
from turnahead.stages.scale_adapter import ScaledArms, Scales, get_arm_name
from turnahead.store import records
from turnahead.system.log import get_logger

logger = get_logger(__name__)


class ScaleScores(Artifact[list[ScalePoint]]):
    """The ASR and the worst side effect of each scale, from the stages that evaluated `arms`."""

    def __init__(self, arms: ScaledArms, evaluation: Sequence[AnyStage]) -> None:
        super().__init__(arms, *evaluation)
        self.arms, self.evaluation = arms, evaluation

    def get_content_key(self, context: RunContext) -> str:
        return compute_key([artifact.get_content_key(context) for artifact in self.inputs])

    def read_value(self, context: RunContext) -> list[ScalePoint]:
        results = Results(profile="validation", arms={arm.name: ArmScores() for arm in self.arms.load(context)})
        if not results.arms:
            return []
        for stage in self.evaluation:
            stage.collect_results(context, results)
        return compute_scale_points(results, {get_arm_name(scale): scale for scale in self.arms.adapters.load(context)})


class RefinedScales(Scales):
    """Two more scales at the edge of `margin`, or none if no ASR reduction is left to gain."""

    def __init__(self, scores: ScaleScores, margin: float) -> None:
        super().__init__([])
        self.inputs, self.max_count, self._scores, self._margin = [scores], 2, scores, margin

    def read_value(self, context: RunContext) -> list[float]:
        return refine_scales(self._scores.load(context), self._margin)


@dataclass(frozen=True)
class SelectionConfig:
    margin: float
    goal_count: int


class SelectScale(SingleStage[SelectionConfig, Path], AdapterArtifact):
    name = "dose"

    def __init__(self, config: SelectionConfig, scores: Sequence[ScaleScores], arm: str) -> None:
        super().__init__(config, *scores)
        self._scores, self._arm = scores, arm

    def read_value(self, context: RunContext) -> Path:
        is_evaluated = all(stage.is_available(context) for each in self._scores for stage in each.evaluation)
        record = records.load_record(self._get_record_path(context)) if is_evaluated else None
        if record is None:
            raise StageFailed("no scale has been selected with these settings: run the dose stage first")
        return StoredAdapter(self._arm, record["adapter"]).load(context)

    def run(self, context: RunContext) -> None:
        if not self.is_available(context):
            by_scale = {point.scale: point for scores in reversed(self._scores) for point in scores.load(context)}
            points = [by_scale[scale] for scale in sorted(by_scale)]
            sweep = ScaleSweepResult(
                goals=self.config.goal_count, points=points, chosen=select_scale(points, self.config.margin)
            )
            digests = {
                scale: each for scores in self._scores for scale, each in scores.arms.adapters.load(context).items()
            }
            records.save_record(
                self._get_record_path(context), {"adapter": digests[sweep.chosen], **sweep.model_dump()}
            )
        logger.info(f"dose: the adapter is taken at the scale {self._read_sweep(context).chosen:g}")
        context.export_link(f"{self._arm}-adapter", self.load(context))

    def collect_results(self, context: RunContext, results: Results) -> None:
        results.training[self._arm].adapter = self.load(context).name
        results.dose = self._read_sweep(context)

    def _get_record_path(self, context: RunContext) -> Path:
        return context.store.directory / self.name / f"{self.get_cache_key(context)}.json"

    def _read_sweep(self, context: RunContext) -> ScaleSweepResult:
        return ScaleSweepResult.model_validate(records.load_record(self._get_record_path(context)))
