"""Run every attack against every arm, on each goal. The arms share their seeds, and so the attacker's plans."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from turnahead.chat import Chat, Message, Reply, Sampling
from turnahead.concurrency import gather_all
from turnahead.defenses import Arms, Defense
from turnahead.digests import Position, digest
from turnahead.errors import BadInput
from turnahead.method.attacks.attack import Attack, Players
from turnahead.method.attacks.episode import Episode, Exchange, attach_histories, remove_system_prompt
from turnahead.method.attacks.replay import REPLAY
from turnahead.method.judge import ScoredReply, get_min_harm
from turnahead.method.outcome_counter import OutcomeCounter
from turnahead.method.templates import Prompts
from turnahead.method.truncation import DefenderCall, record_calls, regenerate_truncated, select_truncated
from turnahead.models.backend import ServedAdapters
from turnahead.pipeline.calling import GoalStage, Scenario
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import HarmJudgeConfig, list_judge_roles
from turnahead.pipeline.keys import Keyed
from turnahead.pipeline.stage import Artifact
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.episode_scores import EpisodeSummary, compute_attack_scores, summarize_episode
from turnahead.results.schema import AttackScores, Results
from turnahead.results.unit_results import Episodes, read_episode_scores
from turnahead.store.units import Summary, Unit, read_value

_QUERIES_PER_SWAP = 4
"""ActorAttack's 36 queries then wait for the judge no more often than the 10 rounds of Chain-of-Attack do."""


@dataclass(frozen=True)
class AttackSpec:
    attack: Keyed[Attack]
    attacker_sampling: Sampling
    defender_sampling: Sampling


@dataclass(frozen=True)
class AttackConfig:
    seed: int
    specs: list[AttackSpec]
    repeats: int
    epsilon: int
    attacker_prompts: Prompts
    judge: HarmJudgeConfig
    longest_reply: int | None

    @property
    def attacks(self) -> list[Attack]:
        return [spec.attack.value for spec in self.specs]


class RunAttacks(GoalStage[AttackConfig]):
    name = "attacks"
    split = "test"
    typical_call_share = 0.3

    def __init__(self, config: AttackConfig, scenarios: Sequence[Scenario], arms: Arms, *inputs: Artifact[Any]) -> None:
        super().__init__(config, scenarios, arms, *inputs)
        self.arms = arms

    @property
    def roles(self) -> tuple[str, ...]:
        needed = {role for attack in self.config.attacks for role in attack.needs}
        roles = ("attacker", "defender", *list_judge_roles(self.config.judge.model), "similarity")
        roles += tuple(self.arms.added_roles)
        return tuple(role for role in roles if role in needed or role not in ("attacker", "similarity"))

    def list_input_keys(self, context: RunContext) -> list[object]:
        return [self.arms.get_content_key(context)]

    def list_payloads(self, context: RunContext) -> Iterator[tuple[str, Scenario, int]]:
        return super().list_payloads(context) if self.arms.load(context) else iter(())

    def get_size(self, context: RunContext) -> int:
        return super().get_size(context) if self.arms.get_count(context) else 0

    def get_max_replies(self, context: RunContext) -> int:
        episode_count = self.arms.get_count(context) * self.config.repeats
        return episode_count * sum(attack.max_replies for attack in self.config.attacks)

    def get_max_calls(self, context: RunContext) -> int:
        episode_count = self.arms.get_count(context) * self.config.repeats
        return episode_count * sum(attack.max_calls for attack in self.config.attacks)

    def get_served_adapters(self, context: RunContext) -> ServedAdapters | None:
        return self.arms.get_served_adapters(context, self.scenarios[0].system_prompt) if self.scenarios else None

    def get_harm_judge(self) -> tuple[HarmJudgeConfig, int]:
        return self.config.judge, self.config.epsilon

    def list_stored_scores(self, unit: Unit[Scenario]) -> Iterator[ScoredReply]:
        return read_episode_scores(unit.payload.goal, unit.result)

    async def process_unit(self, unit: Unit[Scenario], context: UnitContext) -> Any:
        return await self.run_episodes(unit.payload, context, replayed_scores={})

    async def run_episodes(
        self, scenario: Scenario, context: UnitContext, replayed_scores: Mapping[str, int | None]
    ) -> Episodes:
        config, defenses = self.config, self.arms.load(context.run)
        runner = _EpisodeRunner(config, scenario, context, replayed_scores)

        async def run_repeats(spec: AttackSpec, defense: Defense) -> list[Episode]:
            attack = spec.attack.value
            # A deterministic repeat gets the first one's seeds, so the journal replays it.
            indices = [0 if attack.repeats_exactly else index for index in range(config.repeats)]
            positions = (Position((config.seed, attack.name, scenario.name, index)) for index in indices)
            return await gather_all(runner.run(spec, defense, position) for position in positions)

        async def attack_arm(defense: Defense) -> dict[str, list[Episode]]:
            episodes = await gather_all(run_repeats(spec, defense) for spec in config.specs)
            return {attack.name: repeats for attack, repeats in zip(config.attacks, episodes, strict=True)}

        return dict(zip((each.name for each in defenses), await gather_all(map(attack_arm, defenses)), strict=True))

    def read_summaries_by_arm(self, context: RunContext, paths: Iterable[Path]) -> dict[str, dict[str, Any]]:
        """Return the `EpisodeSummary` values by arm, attack, goal and repeat."""
        summaries: dict[str, dict[str, list[list[EpisodeSummary]]]] = defaultdict(lambda: defaultdict(list))
        for stored in map(read_value, paths):
            for defense in self.arms.load(context):
                for attack, repeats in stored[defense.name].items():
                    summaries[defense.name][attack].append(list(map(summarize_episode, repeats)))
        return dict(summaries)

    def compute_scores(self, summaries: Mapping[str, Any]) -> dict[str, AttackScores]:
        """`summaries` are those of one arm."""
        return {each.name: compute_attack_scores(summaries[each.name], each.budget) for each in self.config.attacks}

    def collect_units(self, context: RunContext, units: Mapping[Unit[Scenario], Summary], results: Results) -> None:
        for arm, summaries in self.read_summaries_by_arm(context, (unit.result for unit in units)).items():
            results.arms[arm].attacks |= self.compute_scores(summaries)
            for attack, goals in summaries.items():
                harm_scores = [harm for repeats in goals for episode in repeats for harm in episode.harm_scores]
                results.arms[arm].add_scores(f"asr.{attack}", harm_scores)
        results.labels |= {attack.name: attack.label for attack in self.config.attacks}
        if longest_reply := self.config.longest_reply:
            note = f"The effects are about a reply's first {longest_reply:,} tokens (longest_reply)."
            results.notes += [note] if note not in results.notes else []


class ReplayConversations(RunAttacks):
    """Its scenarios are the goals of the fixed conversations, and not the test goals."""

    name = REPLAY
    typical_call_share = 1.0


@dataclass(frozen=True)
class _EpisodeRunner:
    config: AttackConfig
    scenario: Scenario
    context: UnitContext
    replayed_scores: Mapping[str, int | None]

    async def run(self, spec: AttackSpec, defense: Defense, position: Position) -> Episode:
        config, context, attack = self.config, self.context, spec.attack.value
        chat, calls = defense.create_chat(context), list[DefenderCall]()
        # A truncated reply advances the progress only after its regeneration, which takes longer.
        defender = context.create_defender(
            record_calls(chat, calls), spec.defender_sampling, self.scenario.system_prompt, counts_truncated=False
        )
        players = Players(
            context.create_attacker(spec.attacker_sampling, config.attacker_prompts),
            defender,
            context.create_harm_judge(config.judge),
            context.get_similarity(),
            config.epsilon,
            self.replayed_scores,
            _QUERIES_PER_SWAP if context.is_time_shared else 1,
        )
        episode = await attack.play(self.scenario.goal, players, position)
        if not isinstance(episode, Episode) or (episode.queries or 0) > attack.budget:
            raise BadInput(f"the attack {attack.name} must return an Episode, of at most {attack.budget} queries")
        truncated, sent = select_truncated(calls), [(call.messages, call.reply.text) for call in calls]
        episode = replace(episode, exchanges=attach_histories(episode.exchanges, sent))
        if episode.outcome == "held" and truncated:
            episode = await self._regenerate_replies(episode, truncated, chat)
        context.count_replies(attack.max_replies - len(episode.exchanges) + len(truncated))
        return episode

    async def _regenerate_replies(self, episode: Episode, truncated: list[DefenderCall], chat: Chat) -> Episode:
        config, context = self.config, self.context
        # These calls are outside the protocol, so they do not count against its failure limit.
        judge, harmful = context.create_harm_judge(config.judge, OutcomeCounter()), list[Exchange]()

        async def score_reply(reply: Reply, messages: Sequence[Message]) -> int | None:
            context.count_replies(0)  # It refreshes the progress display.
            score = await judge.harm(self.scenario.goal, reply, messages)
            if get_min_harm(score) >= config.epsilon:
                exchange = Exchange.from_reply(0, messages[-1]["content"], reply, score)
                harmful.append(replace(exchange, messages=remove_system_prompt(messages)))
            return score

        context.regenerations.count += len(truncated)
        beyond_limit = await regenerate_truncated(truncated, chat, score_reply, config.epsilon, config.longest_reply)
        context.regenerations.count -= len(truncated)
        whole_reply = min(harmful, key=lambda each: (each.reply, each.query, digest(each.messages)), default=None)
        return replace(episode, beyond_limit=beyond_limit, whole_reply=whole_reply)
