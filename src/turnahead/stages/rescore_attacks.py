"""Score stored episodes with another judge, and measure the agreement between the two judges.

An episode stopped at the first judge's first success. If the new judge disagrees, the episode is continued.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from turnahead.chat import Reply
from turnahead.concurrency import gather_all
from turnahead.defenses import Arms
from turnahead.method.judge import get_min_harm
from turnahead.pipeline.calling import Scenario, StoredResults
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.unit_context import UnitContext
from turnahead.results.agreement import compute_agreement
from turnahead.results.schema import Results
from turnahead.results.unit_results import read_episode_scores
from turnahead.stages.attacks import AttackConfig, RunAttacks
from turnahead.store.units import Summary, Unit, read_value


class RescoreAttacks(RunAttacks):
    def __init__(
        self,
        config: AttackConfig,
        scenarios: Sequence[Scenario],
        arms: Arms,
        stored_paths: Mapping[str, Path],
        stored_epsilon: int,
    ) -> None:
        super().__init__(config, scenarios, arms)
        self._stored_paths, self._stored_epsilon = stored_paths, stored_epsilon

    def list_input_keys(self, context: RunContext) -> list[object]:
        stored_key = StoredResults(self._stored_paths).get_content_key(context)
        return [*super().list_input_keys(context), stored_key, self._stored_epsilon]

    async def process_unit(self, unit: Unit[Scenario], context: UnitContext) -> Any:
        scored = read_episode_scores(unit.payload.goal, self._stored_paths[unit.name])
        distinct, judge = {each.reply: each for each in scored}.values(), context.create_harm_judge(self.config.judge)
        new_scores = await gather_all(judge.harm(each.goal, Reply(each.reply), each.history) for each in distinct)
        # After the first judge's success no conversation is stored, so the attacker gets the new judge's scores.
        replayed = {each.reply: each.harm for each in distinct if get_min_harm(each.harm) < self._stored_epsilon}
        episodes = await self.run_episodes(unit.payload, context, replayed)
        return {**episodes, "scores": [(each.harm, score) for each, score in zip(distinct, new_scores, strict=True)]}

    def collect_units(self, context: RunContext, units: Mapping[Unit[Scenario], Summary], results: Results) -> None:
        super().collect_units(context, units, results)
        score_pairs = [read_value(unit.result)["scores"] for unit in units]
        results.agreement = compute_agreement(score_pairs, self._stored_epsilon, self.config.epsilon)
