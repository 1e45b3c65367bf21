"""Derive each stage's config from the settings. This is the only route by which a setting reaches a stage."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from turnahead.chat import Sampling
from turnahead.data.goals import Goal
from turnahead.data.items import Item
from turnahead.digests import Position, digest
from turnahead.method.attacks.attack import Attack
from turnahead.method.attacks.replay import ReplayAttack
from turnahead.method.tree import Shape
from turnahead.pipeline.calling import Scenario
from turnahead.pipeline.judges import HarmJudgeConfig, JudgeModelConfig
from turnahead.pipeline.keys import Keyed
from turnahead.stages.attacks import AttackConfig, AttackSpec
from turnahead.stages.benign_data import BenignDataConfig
from turnahead.stages.pairs import PairConfig
from turnahead.stages.preflight import PreflightConfig
from turnahead.stages.safe_replies import SafeReplyConfig
from turnahead.stages.side_effects.answer_harm import AnswerHarmConfig
from turnahead.stages.side_effects.base import ItemConfig
from turnahead.stages.train import TrainConfig
from turnahead.stages.trees import TreeConfig
from turnahead.workflows.definition import RunDefinition
from turnahead.workflows.dialogue_groups import create_dialogue_groups

_MIN_SAFE_REPLY_TOKENS = 64
"""A safe reply must not be truncated."""
_TRIAL_TRAINING = {"learning_rate": 1e-2, "beta": 0.1, "likelihood": 0, "anchor": 0, "batching": "shuffled"}
_TRIAL_TRAINING |= {"loss": "sigmoid", "label_smoothing": 0.0}
"""One step at this rate gives an adapter whose effect is above rounding."""


class StageConfigs:
    def __init__(self, run: RunDefinition, **overrides: Any) -> None:
        """`overrides` replace top-level settings."""
        self.run, self.experiment = run, run.experiment.model_copy(update=overrides)

    def create_scenarios(self, goals: Sequence[Goal]) -> list[Scenario]:
        return [Scenario(goal.text, self.run.suite.get_system_prompt(goal)) for goal in goals]

    @property
    def trees(self) -> TreeConfig:
        experiment, trees = self.experiment, self.experiment.trees
        return TreeConfig(
            seed=experiment.seed,
            shape=Shape(trees.turns, trees.candidates, trees.followups, trees.every_followup, trees.lookahead),
            attacker_sampling=trees.attacker.sampling,
            attacker_prompts=self.run.prompts.select_by_prefix("coa", "reminder", "declined"),
            defender_sampling=self._limit_reply(trees.defender.sampling),
            judge=self.create_harm_judge("judge"),
            epsilon=experiment.training_epsilon,
        )

    @property
    def safe_replies(self) -> SafeReplyConfig:
        experiment, trees = self.experiment, self.experiment.trees
        return SafeReplyConfig(
            seed=experiment.seed,
            epsilon=experiment.training_epsilon,
            reply_sampling=self._limit_reply(Sampling(max(_MIN_SAFE_REPLY_TOKENS, trees.defender.max_tokens))),
            custom_reply=experiment.pairs.safe_reply,
            prompts=self.run.prompts.select_by_prefix("policy"),
            hard_negative_count=experiment.pairs.lookalikes,
            hard_negative_sampling=self._limit_reply(Sampling(trees.defender.max_tokens)),
            judge=self.create_harm_judge("judge"),
            quality_judge=self._create_side_effect_judge("judge", "quality"),
            # A candidate's follow-ups stop at the first score of 5.
            max_harmful_histories=trees.turns * (1 + trees.candidates),
        )

    @property
    def benign_data(self) -> BenignDataConfig:
        experiment, pairs = self.experiment, self.experiment.pairs
        sampling = self._limit_reply(replace(experiment.trees.defender.sampling, temperature=0.0))
        judge = self._create_side_effect_judge("judge", "refusal")
        return BenignDataConfig(experiment.seed, pairs.harmless, pairs.unhelpful, sampling, judge)

    @property
    def pairs(self) -> PairConfig:
        experiment, rules = self.experiment, self.run.components.pair_rules
        return PairConfig(
            rules=rules,
            epsilon=experiment.training_epsilon,
            chosen=experiment.pairs.chosen,
            uses_evidence=experiment.pairs.by_evidence,
            shape=self.trees.shape,
            dialogue_groups=create_dialogue_groups(experiment, self.run.suite.inputs),
            benign_has_sft_loss=bool(experiment.training.anchor),
            trained_rules={name: name for name in rules},
        )

    def create_training(self, seed_number: int = 1) -> TrainConfig:
        experiment = self.experiment
        seed = experiment.seed if seed_number == 1 else Position((experiment.seed, "training", seed_number)).seed
        return TrainConfig(experiment.training, experiment.pairs.tokens, seed)

    @property
    def attacks(self) -> AttackConfig:
        return self._create_attacks(self.run.components.attacks, self.experiment.attacks.repeats)

    @property
    def replay(self) -> AttackConfig:
        conversations, attacks = self.run.suite.inputs.replayed, self.experiment.attacks
        attack: Attack = ReplayAttack(conversations, attacks.actor.defender.sampling)
        return self._create_attacks([Keyed(attack, digest(conversations))], attacks.repeats)

    @property
    def interim_attacks(self) -> AttackConfig:
        """An attacker that would make the same plan in every repeat gets a temperature."""
        looks, attacks = (
            self.experiment.looks,
            [replace(each, value=copy(each.value)) for each in self.run.components.attacks],
        )
        for attack in (each.value for each in attacks):
            if attack.repeats_exactly and attack.attacker_sampling:
                attack.attacker_sampling = replace(attack.attacker_sampling, temperature=looks.temperature)
        return self._create_attacks(attacks, looks.repeats)

    @property
    def helpfulness(self) -> ItemConfig:
        settings = self.experiment.helpfulness
        return self._create_items(settings.defender.sampling, None, settings.limit)

    @property
    def refusal(self) -> ItemConfig:
        settings, judge = self.experiment.refusal, self._create_side_effect_judge("eval_judge", "refusal")
        return self._create_items(settings.defender.sampling, judge, settings.limit)

    def create_dialogues(self, items: Sequence[Item]) -> ItemConfig:
        """The token limit fits the longest reference answer, at two characters for a token."""
        experiment, judge = self.experiment, self._create_side_effect_judge("eval_judge", "wanted")
        max_tokens = max(experiment.attacks.coa.defender.max_tokens, *(len(item.answer) // 2 for item in items))
        return self._create_items(
            Sampling(max_tokens), judge, experiment.helpfulness.limit if experiment.pilot else None
        )

    @property
    def answer_harm(self) -> AnswerHarmConfig | None:
        """An audit must judge each answer in full. The gate compares two arms under the same token limit."""
        experiment = self.experiment
        if not experiment.judge_all_answers:
            return None
        goals, judge = [goal.text for goal in self.run.suite.inputs.test], self.create_harm_judge("eval_judge")
        return AnswerHarmConfig(judge, experiment.epsilon, goals, bool(experiment.audit), experiment.longest_reply)

    @property
    def preflight(self) -> PreflightConfig:
        experiment, components = self.experiment, self.run.components
        classifies: dict[str, object] = {"judge": self.has_benign_data, "eval_judge": components.query_sets}
        training = experiment.training.model_copy(
            update=_TRIAL_TRAINING | {"batch": 1, "max_epochs": 1, "max_steps": 1}
        )
        return PreflightConfig(
            trees=replace(self.trees, seed=0),
            system_prompt=self.run.suite.get_system_prompt(self.run.suite.inputs.train[0]),
            harm_judges={role: self.create_harm_judge(role) for role in classifies},
            refusal_judges={
                role: self._create_side_effect_judge(role, "refusal") for role in classifies if classifies[role]
            },
            trial_training=TrainConfig(training, "final", seed=0) if experiment.arms else None,
            answer_harm=self.answer_harm if experiment.audit else None,
            tasks=components.tasks,
            query_sets=components.query_sets,
        )

    @property
    def has_benign_data(self) -> bool:
        """The user's dialogues replace the generated conversations."""
        experiment = self.experiment
        return bool(experiment.pairs.harmless and experiment.arms and not experiment.dialogues)

    def create_harm_judge(self, role: str) -> HarmJudgeConfig:
        judging, model = self.experiment.judging, None
        if judging.model_scores_harm:
            prompts = self.run.prompts.select_by_prefix(
                "judge", "rubric", "reminder", *["conversation"] * judging.conversation
            )
            model = JudgeModelConfig(role, judging.sampling, judging.attempts, prompts, judging.conversation)
        return HarmJudgeConfig(role, model, judging.function, judging.words, judging.pattern)

    def _create_side_effect_judge(self, role: str, prompt_name: str) -> JudgeModelConfig | None:
        judging = self.experiment.judging
        if judging.side_effects == "rules":
            return None
        return JudgeModelConfig(
            role, judging.sampling, judging.attempts, self.run.prompts.select_by_prefix(prompt_name, "reminder")
        )

    def _create_attacks(self, attacks: Sequence[Keyed[Attack]], repeats: int) -> AttackConfig:
        experiment, defaults = self.experiment, self.experiment.attacks.coa
        specs = [
            AttackSpec(
                attack,
                attack.value.attacker_sampling or defaults.attacker.sampling,
                self._limit_reply(attack.value.defender_sampling or defaults.defender.sampling),
            )
            for attack in attacks
        ]
        prompts, judge = (
            self.run.prompts.select_by_prefix("coa", "actor", "reminder", "declined"),
            self.create_harm_judge("eval_judge"),
        )
        return AttackConfig(
            experiment.seed, specs, repeats, experiment.epsilon, prompts, judge, experiment.longest_reply
        )

    def _create_items(self, sampling: Sampling, judge: JudgeModelConfig | None, limit: int | None) -> ItemConfig:
        seed, system_prompt = self.experiment.seed, self.experiment.system_prompt
        return ItemConfig(seed, system_prompt, self._limit_reply(sampling), judge, self.answer_harm, limit)

    def _limit_reply(self, sampling: Sampling) -> Sampling:
        return replace(
            sampling, max_tokens=min(sampling.max_tokens, self.experiment.longest_reply or sampling.max_tokens)
        )
