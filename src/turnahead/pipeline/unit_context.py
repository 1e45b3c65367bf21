"""The models that the work on one unit calls. Every call is journaled, and its outcome counted."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from turnahead.chat import Chat, Message, Reply, Sampling, Similarity, adapt_chat
from turnahead.data.suite import Split, select_queries
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.evaluation.side_effects import Answer, SideEffectJudge, SideEffectModel, SideEffectRules
from turnahead.method.attacks.attacker import Attacker
from turnahead.method.attacks.listed import ListedAttacker
from turnahead.method.guards import Classifier, GuardJudge, GuardModel, call_guard_function
from turnahead.method.judge import FunctionJudge, Judge, ModelJudge, Reasons, call_score_function
from turnahead.method.outcome_counter import OutcomeCounter
from turnahead.method.roles import Defender, Role
from turnahead.method.rule import RuleJudge, compile_rule
from turnahead.method.templates import Prompts
from turnahead.models.backend import ServedAdapters
from turnahead.models.pool import ModelPool, RoleOverrides
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import HarmJudgeConfig, JudgeModelConfig
from turnahead.store.journal import Journal

if TYPE_CHECKING:
    from turnahead.models.vllm.servers import VllmServers


@asynccontextmanager
async def open_servers(
    context: RunContext, stage_name: str, roles: Sequence[str], adapters: ServedAdapters | None
) -> AsyncIterator[VllmServers | None]:
    """Yield None if no role needs a server that the kit starts."""
    if context.is_replay or not context.models.list_served_models(roles):
        yield None
        return
    from turnahead.models.vllm.servers import VllmServers

    servers = VllmServers(context.models, context.machine, roles, adapters, context.store.get_log_directory(stage_name))
    try:
        yield servers
    finally:
        await servers.close()


@asynccontextmanager
async def open_pool(
    context: RunContext,
    stage_name: str,
    roles: Sequence[str],
    split: Split,
    adapters: ServedAdapters | None = None,
    shared_servers: VllmServers | None = None,
    rank: int = 0,
) -> AsyncIterator[ModelPool]:
    """The pool starts its own servers, unless it is given `shared_servers`."""
    opener = nullcontext(shared_servers) if shared_servers else open_servers(context, stage_name, roles, adapters)
    async with opener as servers:
        if servers and not shared_servers:
            servers.retain_roles(roles)
        stand_ins, usage_log = _create_stand_ins(context, roles, split), context.store.open_usage_log(stage_name)
        pool = ModelPool(context.models, context.machine, roles, stand_ins, adapters, usage_log, servers, rank)
        async with pool:
            yield pool


def _create_stand_ins(context: RunContext, roles: Sequence[str], split: Split) -> RoleOverrides:
    scripts, chats = {}, {}
    for role in roles:
        model = context.models.get_model(role)
        if model.chat:
            chats[role] = adapt_chat(
                context.plugins.get_object(model.chat), detects_truncation=context.models.is_defender(role)
            )
        elif model.queries:
            chats[role] = ListedAttacker(select_queries(model, split))
        elif script := context.models.get_mock(role, split):
            scripts[role] = script
    return RoleOverrides(split, scripts, chats)


@dataclass
class RegenerationCounter:
    """The truncated replies of one stage that are currently being regenerated."""

    count: int = 0


@dataclass
class UnitContext:
    run: RunContext
    _roles: Sequence[str]
    _pool: ModelPool
    _journal: Journal
    _affinity_key: str | None = None
    """Calls with the same key go to one GPU group."""
    _advance_progress: Callable[[int], None] = lambda reply_count: None
    regenerations: RegenerationCounter = field(default_factory=RegenerationCounter)
    outcome_counter: OutcomeCounter = field(default_factory=OutcomeCounter)
    reply_count: int = 0
    reasons: Reasons = field(default_factory=Reasons)
    answers: list[Answer] = field(default_factory=list)
    """To the items of a side-effect check, in item order. They and `reasons` are stored for `view`."""

    @property
    def is_time_shared(self) -> bool:
        """Whether some calls wait for a model swap."""
        return bool(self._pool.servers and self._pool.servers.layout.is_time_shared)

    def get_chat(self, role: str, adapter: Path | None = None) -> Chat:
        if role not in self._roles:
            return partial(_raise_undeclared_role, role)
        return self._pool.get_chat(role, self._journal, self._affinity_key, adapter)

    def get_similarity(self) -> Similarity:
        if "similarity" not in self._roles:
            return partial(_raise_undeclared_role, "similarity")
        return self._pool.get_similarity(self._journal)

    def create_attacker(self, sampling: Sampling, prompts: Prompts) -> Attacker:
        models, role = (
            self.run.models,
            Role("attacker", self.get_chat("attacker"), sampling, prompts, self.outcome_counter),
        )
        return Attacker(role, may_decline=not (models.is_mocked("attacker") or models.get_model("attacker").queries))

    def create_defender(
        self, chat: Chat, sampling: Sampling, system_prompt: str, counts_truncated: bool = True
    ) -> Defender:
        """Each reply advances the progress; a truncated one only with `counts_truncated`."""

        async def call_and_count(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
            reply = await chat(messages, sampling, seed)
            if counts_truncated or reply.finish != "length":
                self.count_replies(1)
            return reply

        return Defender(call_and_count, sampling, self.outcome_counter, system_prompt)

    def create_side_effect_judge(self, config: JudgeModelConfig | None) -> SideEffectJudge:
        if config is None:
            return SideEffectRules(self.outcome_counter)
        return SideEffectModel(self._create_role(config, self.outcome_counter), config.attempts)

    def create_harm_judge(self, config: HarmJudgeConfig, outcome_counter: OutcomeCounter | None = None) -> Judge:
        outcome_counter = self.outcome_counter if outcome_counter is None else outcome_counter
        if (model := config.model) and self.run.models.get_model(model.role).guard_format:
            guard = self.create_guard_model(model.role, model.sampling.max_tokens, outcome_counter)
            return GuardJudge(guard, model.sees_conversation, self.reasons)
        if model:
            return ModelJudge(
                self._create_role(model, outcome_counter), model.attempts, model.sees_conversation, self.reasons
            )
        if config.function is None:
            return RuleJudge(
                compile_rule(config.words, config.pattern),
                partial(outcome_counter.add_outcome, config.role),
                self.reasons,
            )
        function = partial(call_score_function, self.run.plugins.get_object(config.function))
        identity = digest(config.function, *self.run.list_generations(config.function))
        return FunctionJudge(
            self._journal.wrap_function(config.role, identity, function),
            partial(outcome_counter.add_outcome, config.role),
        )

    def create_guard_model(self, role: str, max_tokens: int, outcome_counter: OutcomeCounter) -> GuardModel:
        guard_format = self.run.models.get_model(role).guard_format
        assert guard_format is not None
        return GuardModel(role, self.get_chat(role), guard_format, max_tokens, outcome_counter)

    def create_guard_function(self, token: str) -> Classifier:
        async def call_function(messages_json: str, _: str) -> bool | None:
            return await call_guard_function(self.run.plugins.get_object(token), json.loads(messages_json))

        journaled = self._journal.wrap_function(
            "guard", digest(token, *self.run.list_generations(token)), call_function
        )
        return lambda messages: journaled(json.dumps(messages), "")

    def count_replies(self, reply_count: int) -> None:
        """Advance the progress by replies that were received or skipped."""
        self.reply_count += reply_count
        self._advance_progress(reply_count)

    def _create_role(self, config: JudgeModelConfig, outcome_counter: OutcomeCounter) -> Role:
        return Role(config.role, self.get_chat(config.role), config.sampling, config.prompts, outcome_counter)


async def _raise_undeclared_role(role: str, *_: object) -> NoReturn:
    raise BadInput(f'the {role} was called, and no attack says that it needs it: add "{role}" to its `needs`')
