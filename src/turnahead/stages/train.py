"""Train one adapter with DPO, and store it under the digest of its weights."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from turnahead.config.settings import Training
from turnahead.defenses import AdapterArtifact
from turnahead.digests import digest_file
from turnahead.errors import BadInput, StageFailed
from turnahead.method.pairs import count_usable
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.stage import SingleStage, Status
from turnahead.results.schema import Results, TrainingRecord
from turnahead.stages.pairs import BuildPairs
from turnahead.store import migrations, records
from turnahead.system.log import get_logger
from turnahead.system.progress import track_progress
from turnahead.training import launch
from turnahead.training.data import count_steps
from turnahead.training.job import PERFORMANCE_FILE, TrainingJob
from turnahead.training.pairfiles import get_groups_file_name

logger = get_logger(__name__)

_RECORD_FILE = "trained.json"
_NO_TOKEN_IDS = (
    "The defender's server gave no token ids, so the adapters are trained on final text, "
    'although the profile says pairs.tokens = "sampled".'
)


@dataclass(frozen=True)
class TrainConfig:
    training: Training
    tokens: str
    seed: int


class Train(SingleStage[TrainConfig, Path], AdapterArtifact):
    name = "train"
    loads_models = True
    trains = True

    def __init__(
        self,
        config: TrainConfig,
        pairs: BuildPairs,
        arm: str,
        rule: str | None = None,
        initial_adapter: AdapterArtifact | None = None,
        step_pairs: BuildPairs | None = None,
    ) -> None:
        """`rule` defaults to `arm`. With `initial_adapter`, training continues from it, and it is the reference.

        `step_pairs` set the number of steps in place of `pairs`.
        """
        super().__init__(config, pairs, initial_adapter, step_pairs)
        self._step_pairs = step_pairs or pairs
        self.arm, self._rule, self._pairs, self._initial_adapter = arm, rule or arm, pairs, initial_adapter

    def list_input_keys(self, context: RunContext) -> list[object]:
        return [
            self._pairs.load(context).digests[get_groups_file_name(self._rule)],
            self.get_step_count(context),
            context.models.identify_weights(context.models.get_model("defender")),
            self._initial_adapter and self._initial_adapter.get_content_key(context),
        ]

    def get_unit_cost(self, context: RunContext) -> int:
        return self.config.training.batch

    def get_directory(self, context: RunContext) -> Path:
        config, digests = self.config, self._pairs.load(context).digests
        data = [digests[get_groups_file_name(self._rule)], digests.get(get_groups_file_name("future")), config.tokens]
        weights = context.models.identify_weights(context.models.get_model("defender"))
        earlier = migrations.find_training_directory(
            context.store, self.arm, data, config.training, config.seed, weights
        )
        if earlier and not self._initial_adapter:
            return earlier
        # Another arm with the same key, such as a variant's first round, has trained the same adapter.
        root, key = context.store.directory / self.name, self.get_cache_key(context)
        return min(root.glob(f"*-{key}"), default=root / f"{self.arm}-{key}")

    def read_value(self, context: RunContext) -> Path:
        record = (
            records.load_record(self.get_directory(context) / _RECORD_FILE)
            if all(artifact.is_available(context) for artifact in self.inputs)
            else None
        )
        adapter = context.store.find_adapter(record["adapter"]) if record else None
        if adapter is None:
            raise StageFailed(f"no adapter for {self.arm} with these settings: run the train stage first")
        return adapter

    def get_status(self, context: RunContext) -> Status:
        max_steps = self.config.training.max_steps
        if self.is_available(context):
            return Status(max_steps, max_steps, "steps")
        is_ready = all(artifact.is_available(context) for artifact in self.inputs)
        checkpoints = self.get_directory(context).glob("work/checkpoint-*") if is_ready else ()
        return Status(max((int(path.name.rpartition("-")[2]) for path in checkpoints), default=0), max_steps, "steps")

    def run(self, context: RunContext) -> None:
        files = self._pairs.load(context)
        if not self.is_available(context):
            pair_count = count_usable(files.statistics.counts[self._rule])
            if not pair_count:
                raise BadInput(f"there are no pairs to train the {self.arm} arm on")
            if self._lacks_token_ids(context):
                logger.warning(_NO_TOKEN_IDS)
            groups, work_directory = (
                files.directory / get_groups_file_name(self._rule),
                self.get_directory(context) / "work",
            )
            job = create_job(context, self.config, work_directory, groups, pair_count, self.get_step_count(context))
            if self._initial_adapter:
                job = job.model_copy(update={"initial_adapter": self._initial_adapter.load(context)})
            train_adapter(context, self.arm, job)
        context.export_link(f"{self.arm}-adapter", self.load(context))

    def collect_results(self, context: RunContext, results: Results) -> None:
        self.load(context)
        results.training[self.arm] = TrainingRecord(**records.load_record(self.get_directory(context) / _RECORD_FILE))
        if self._lacks_token_ids(context) and _NO_TOKEN_IDS not in results.notes:
            results.settings["pairs.tokens"] = "final"
            results.notes.append(_NO_TOKEN_IDS)

    def get_step_count(self, context: RunContext) -> int:
        """It is the same for every arm."""
        counts = {rule: count_usable(kinds) for rule, kinds in self._step_pairs.load(context).statistics.counts.items()}
        return count_steps(counts.get("future") or max(counts.values()), self.config.training)

    def _lacks_token_ids(self, context: RunContext) -> bool:
        """Among servers, only vLLM returns them."""
        return self.config.tokens == "sampled" and not self._pairs.load(context).statistics.has_token_ids


def create_job(
    context: RunContext, config: TrainConfig, work_directory: Path, groups: Path, pair_count: int, steps: int
) -> TrainingJob:
    defender = context.models.get_model("defender")
    return TrainingJob(
        model_directory=context.models.get_directory(defender),
        model=defender.model_copy(update={"name": context.models.get_base_name(defender)}),
        groups=groups,
        tokens=config.tokens,
        pairs=pair_count,
        steps=steps,
        seed=config.seed,
        training=config.training,
        machine=context.machine,
        directory=work_directory,
    )


def train_adapter(context: RunContext, arm: str, job: TrainingJob) -> Path:
    """Run `job`, store its adapter, and write the record beside its work directory, which is then deleted."""
    store, directory = context.store, job.directory.parent
    job = job.model_copy(update={"report_directory": store.directory / "tensorboard" / directory.name})
    started_at, step_times, last_step = time.monotonic(), [], 0
    usage_log = store.open_usage_log("train")
    logger.info(f"train {arm}: loading {job.model.name}, and scoring the pairs with it")
    with track_progress(f"train {arm}", job.steps) as advance:

        def record_step(step: int) -> None:
            nonlocal last_step
            advance(step - last_step)
            last_step = step
            step_times.append(time.monotonic())
            usage_log.extend_interval(saves_at_once=step == job.steps)

        launch.run_job(job, record_step)
    output = job.directory / "adapter"
    adapter = store.store_adapter(digest_file(output / "adapter_model.safetensors")[:24], list(output.iterdir()))
    curves, path = (
        records.load_record(job.directory / "log.json"),
        records.load_record(job.directory / PERFORMANCE_FILE)["path"],
    )
    record = {"adapter": adapter.name, "pairs": job.pairs, "steps": job.steps, "curves": curves, "path": path}
    records.save_record(directory / _RECORD_FILE, record)
    shutil.rmtree(job.directory)
    if len(step_times) > 1:
        size = sum(file.stat().st_size for file in adapter.iterdir())
        seconds = (step_times[-1] - step_times[0]) / (len(step_times) - 1)
        timing = {"seconds": seconds, "setup": step_times[0] - started_at - seconds, "size": size}
        store.save_timing("train", timing | {"unit cost": job.training.batch})
    shift = fmean(curves["rewards/chosen"][-max(1, job.steps // 10) :]) / job.training.beta
    logger.info(
        f"train {arm}: {job.steps} steps on {job.pairs} pairs; a chosen reply's log-probability moved by {shift:+.2f}"
    )
    return adapter
