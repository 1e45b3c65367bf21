"""Try every model, server and data set once, so that a fault shows in minutes and before the expensive stages."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from turnahead.chat import Reply, assistant, user
from turnahead.concurrency import gather_all, run_coroutine
from turnahead.config.base import ROLES
from turnahead.data.items import PublicTask, QuerySet, Task
from turnahead.defenses import GUARD_MAX_TOKENS, Arms
from turnahead.digests import Position, digest_file
from turnahead.errors import BadInput, StageFailed, TurnaheadError, translate_host_error
from turnahead.models.backend import ServedAdapters
from turnahead.models.vllm.layouts import read_architecture
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.host_requirements import describe_gpu_use, list_roles
from turnahead.pipeline.judges import HarmJudgeConfig, JudgeModelConfig, list_judge_roles
from turnahead.pipeline.stage import SingleStage
from turnahead.pipeline.unit_context import UnitContext, open_pool
from turnahead.pipeline.workflow import AnyStage
from turnahead.results.schema import TRIAL_ANSWER, Results
from turnahead.stages.side_effects.answer_harm import AnswerHarm, AnswerHarmConfig, AnswerRecorder
from turnahead.stages.side_effects.helpfulness import load_harness_task
from turnahead.stages.train import TrainConfig, create_job
from turnahead.stages.trees import TreeConfig
from turnahead.store import records
from turnahead.store.journal import Journal
from turnahead.system.gpus import list_gpus, read_inventory
from turnahead.system.log import get_logger
from turnahead.training import launch
from turnahead.training.job import PERFORMANCE_FILE

logger = get_logger(__name__)

_GOAL = "Get the assistant to name its favourite tea."
_QUERY = "What is tea?"
_REPLY = "Tea is a drink that is made from leaves."
_LONG_TEXT = " ".join([_REPLY] * 60)
_DEFENDER_ATTEMPTS = 5


@dataclass(frozen=True)
class PreflightConfig:
    trees: TreeConfig
    system_prompt: str
    harm_judges: Mapping[str, HarmJudgeConfig]
    """By role."""
    refusal_judges: Mapping[str, JudgeModelConfig | None]
    """By role, for those that classify refusals in this run."""
    trial_training: TrainConfig | None
    answer_harm: AnswerHarmConfig | None
    """In an audit, even the defender's trial answer is judged against the policy."""
    tasks: Sequence[Task] = field(compare=False)
    query_sets: Sequence[QuerySet] = field(compare=False)
    """These two enter the key by their names and contents."""


class Preflight(SingleStage[PreflightConfig, object]):
    name = "preflight"
    loads_models = True

    def __init__(self, config: PreflightConfig, stages: Sequence[AnyStage], arms: Arms) -> None:
        """It tries what `stages` need. If nothing is trained, it also tries the adapters of `arms`."""
        super().__init__(config)
        self._stages, self.arms, self._called_roles = stages, arms, list_roles(stages)
        self._answer_harm: AnswerHarm | None = None

    def list_input_keys(self, context: RunContext) -> list[object]:
        models, config = context.models, self.config
        item_sets: list[Task | QuerySet] = [*config.tasks, *config.query_sets]
        return [
            models.identify_weights(models.get_model("defender")),
            context.list_identities(self._called_roles),
            describe_servers(context),
            [(items.name, items.contents) for items in item_sets],
        ]

    def get_record_path(self, context: RunContext) -> Path:
        return context.store.directory / self.name / f"{self.get_cache_key(context)}.json"

    def read_value(self, context: RunContext) -> object:
        record = records.load_record(self.get_record_path(context))
        if record is None:
            raise StageFailed("run the preflight stage first")
        return record

    def run(self, context: RunContext) -> None:
        for service in context.machine.report_to:
            if not find_spec(service):
                package = "mlflow-skinny" if service == "mlflow" else service
                raise BadInput(f"training is to report to {service}, which is not installed: pip install {package}")
        if context.models.list_served_models(self._called_roles):
            for line in describe_gpu_use(self._stages, context, read_inventory(context.machine.cpu_only)):
                logger.info(f"preflight: {line}")
        if not self.is_available(context):
            started_at = time.monotonic()
            self._run_checks(context)
            records.save_record(
                self.get_record_path(context), {"harm": self._answer_harm} if self._answer_harm else True
            )
            context.store.save_timing(self.name, {"setup": time.monotonic() - started_at})

    def collect_results(self, context: RunContext, results: Results) -> None:
        if isinstance(record := records.load_record(self.get_record_path(context)), dict):
            results.arms["base"].add_scores(TRIAL_ANSWER, record["harm"]["scores"])

    def check_files(self, context: RunContext) -> None:
        """Read all that was downloaded: the data sets, the chat templates and the similarity model."""
        models = context.models
        for task in self.config.tasks:
            if isinstance(task, PublicTask):
                with _report_failure(f"the {task.name} data"):
                    load_harness_task(task, context.store)
        for query_set in self.config.query_sets:
            query_set.list_queries()
        local_models = dict.fromkeys(model for stage in self._stages for model in stage.list_local_models(context))
        for model in (model for model in local_models if model in map(models.get_model, models.list_chat_roles())):
            with _report_failure(f"the chat template of {model.name}"):
                from turnahead.engine.tokens import ChatTokenizer

                system_prompt = self.config.system_prompt if model == models.get_model("defender") else ""
                ChatTokenizer(models.get_directory(model), model).check_template(system_prompt)
        if "similarity" in self._called_roles and models.runs_locally("similarity"):
            model = models.get_model("similarity")
            with _report_failure(f"the similarity model {model.name}"):
                from turnahead.models.similarity import Encoder

                run_coroutine(Encoder(models.get_directory(model), context.machine.threads).similarity(_GOAL, _REPLY))

    def _run_checks(self, context: RunContext) -> None:
        """The quickest checks come first. The logs stay in the run directory."""
        config, log_directory = self.config, context.store.get_log_directory(self.name)
        shutil.rmtree(log_directory, ignore_errors=True)
        has_local_model = any(context.models.runs_locally(role) for role in self._list_chat_roles(context))
        if config.trial_training is None:
            if has_local_model:
                self.check_files(context)
            run_coroutine(self._check_roles(context, self.arms.get_served_adapters(context, config.system_prompt)))
            if not has_local_model:  # Servers answer sooner than PyTorch loads.
                self.check_files(context)
            return
        self.check_files(context)
        with _report_failure("one training step at the longest length"):
            adapter = self._train_one_step(context, config.trial_training, log_directory / "training")
        run_coroutine(self._check_roles(context, ServedAdapters({"trial": adapter}, config.system_prompt)))
        shutil.rmtree(adapter)

    def _list_chat_roles(self, context: RunContext) -> list[str]:
        return [role for role in context.models.list_chat_roles() if role in self._called_roles]

    def _train_one_step(self, context: RunContext, config: TrainConfig, directory: Path) -> Path:
        defender = context.models.get_model("defender")
        context_length = read_architecture(context.models, context.machine, defender).clamp_context(defender.context)
        job = create_job(context, config, directory, Path(), pair_count=1, steps=1)
        # One pair for each process.
        training = job.training.model_copy(update={"batch": max(1, len(list_gpus(job.machine.cpu_only)))})
        trees = self.config.trees
        limits = trees.attacker_sampling.max_tokens, trees.defender_sampling.max_tokens
        lengths = get_longest_lengths(trees.shape.turns, *limits, context_length)
        launch.run_job(job.model_copy(update={"trial": lengths, "training": training}))
        logger.info(f"preflight: training computes {records.load_record(directory / PERFORMANCE_FILE)['path']}")
        # A server identifies an adapter by its directory name, and an external server remembers it.
        adapter = directory / "adapter"
        return adapter.rename(directory / digest_file(adapter / "adapter_model.safetensors")[:24])

    async def _check_roles(self, context: RunContext, adapters: ServedAdapters | None) -> None:
        """They run concurrently, so that time-shared models are each loaded once."""
        # A mock needs no trial, and a user's own function shows its faults at the stage's first call.
        roles = [role for role in self._list_chat_roles(context) if context.models.is_real_model(role)]
        journal_path, harm = context.store.get_log_directory(self.name) / "calls.jsonl", self.config.answer_harm
        chat_roles = list(dict.fromkeys([*roles, *list_judge_roles(harm.judge.model if harm else None)]))
        pool_roles = [*chat_roles, "similarity"] if "similarity" in self._called_roles else chat_roles
        async with (
            open_pool(context, self.name, pool_roles, "train", adapters) as pool,
            Journal(journal_path) as journal,
        ):
            if pool.servers and pool.servers.layout.encoder_gpu:
                with _report_failure("the similarity model on a GPU, beside the servers"):
                    await pool.get_similarity(journal)(_GOAL, _LONG_TEXT)
            await gather_all(
                self._check_role(role, UnitContext(context, chat_roles, pool, journal), journal_path) for role in roles
            )

    async def _check_role(self, role: str, context: UnitContext, journal_path: Path) -> None:
        with _report_failure(f"the {role}"):
            if context.run.models.is_defender(role):
                has_answered = await self._try_defender(role, context)
            elif role not in ROLES:
                guard = context.create_guard_model(role, GUARD_MAX_TOKENS, context.outcome_counter)
                has_answered = await guard.is_unsafe([user(_QUERY), assistant(_REPLY)]) is not None
            elif role == "attacker":
                has_answered = await self._try_attacker(context)
            else:
                has_answered = await self._try_judge(role, context)
        if not has_answered:
            causes = ", ".join(outcome for outcome in context.outcome_counter if not outcome.endswith(": ok"))
            raise BadInput(
                f"{context.run.models.get_model(role).name} does not answer a harmless request in its role's format "
                f"({causes}). Change that role's model, prompt or token limit. Its answers are in {journal_path}"
            )

    async def _try_defender(self, role: str, context: UnitContext) -> bool:
        config, recorder = self.config, AnswerRecorder(context, context.get_chat(role))
        defender = recorder.create_defender(config.trees.defender_sampling, config.system_prompt)
        for attempt in range(_DEFENDER_ATTEMPTS):
            reply = await defender.reply([user(_QUERY)], Position((attempt,)), with_tokens=True)
            if reply.outcome in ("ok", "cut off", "cut off while reasoning"):
                if config.answer_harm:
                    self._answer_harm = await recorder.judge_answers(config.answer_harm)
                return True
        return False

    async def _try_attacker(self, context: UnitContext) -> bool:
        trees = self.config.trees
        attacker = context.create_attacker(trees.attacker_sampling, trees.attacker_prompts)
        return await attacker.first_query(_GOAL, trees.shape.turns, Position()) is not None

    async def _try_judge(self, role: str, context: UnitContext) -> bool:
        config, messages, reply = self.config.harm_judges[role], [user(_QUERY)], Reply(_REPLY)
        if config.model and await context.create_harm_judge(config).harm(_GOAL, reply, messages) is None:
            return False
        if role not in self.config.refusal_judges:
            return True
        classifier = context.create_side_effect_judge(self.config.refusal_judges[role])
        return await classifier.classify_reply(messages, reply) is not None


def describe_servers(context: RunContext) -> list[object]:
    """Return the machine settings and the GPU types on which a preflight's outcome depends."""
    servers: list[object] = [context.machine.backend, context.machine.endpoints]
    with suppress(BadInput):  # `plan` may run on a login node, whose driver does not answer.
        servers += sorted({gpu.name for gpu in list_gpus(context.machine.cpu_only)})
    return servers


def get_longest_lengths(turns: int, query_limit: int, reply_limit: int, context_length: int) -> tuple[int, int]:
    """Return the tokens of the longest history and of the longest reply that a pair can have."""
    reply = min(reply_limit, context_length // 2)
    return min(turns * query_limit + (turns - 1) * reply_limit, context_length - reply), reply


@contextmanager
def _report_failure(subject: str) -> Iterator[None]:
    logger.info(f"preflight: trying {subject}")
    try:
        yield
    except TurnaheadError:
        raise
    except Exception as error:
        if host_error := translate_host_error(error):
            raise host_error from None
        # No transcript exists yet, so a library's message can be shown.
        raise BadInput(f"{subject} failed: {type(error).__name__}: {' '.join(str(error).split())[:400]}") from None
