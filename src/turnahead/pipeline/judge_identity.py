"""A judge's server may change its address and keep its stored scores. Another model with the same name must not.

So a judge at a new address scores a sample of the stored replies again, and has to agree with the stored scores.
"""

from typing import Any

from turnahead.chat import Reply
from turnahead.concurrency import gather_all
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.method.judge import ScoredReply
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judges import HarmJudgeConfig
from turnahead.pipeline.unit_context import UnitContext, open_pool
from turnahead.store import records
from turnahead.store.archive import archive_reports
from turnahead.store.journal import Journal
from turnahead.store.units import Unit

SAMPLE_SIZE = 10
"""Of harmful replies, and again of safe ones."""


async def verify_judge_identity(stage: CallingStage[Any, Any], context: RunContext, units: list[Unit[Any]]) -> None:
    judge, epsilon = stage.get_harm_judge() or (None, 0)
    if judge is None or judge.model is None or judge.role not in context.machine.endpoints:
        return
    path = context.store.directory / "addresses" / f"{stage.name}-{context.models.get_identity(judge.role)}.json"
    stored_address, address = records.load_record(path), digest(context.machine.endpoints[judge.role].url)
    if stored_address not in (None, address) and units:
        await _require_agreement(stage, context, judge, epsilon, _sample_scores(stage, units, epsilon))
    if stored_address != address:
        records.save_record(path, address)


def _sample_scores(
    stage: CallingStage[Any, Any], units: list[Unit[Any]], epsilon: int
) -> dict[bool, list[ScoredReply]]:
    """Return replies by whether they were scored as harmful, with at most one of each class from a unit."""
    samples: dict[bool, list[ScoredReply]] = {True: [], False: []}
    for unit in units:
        by_class = {each.harm >= epsilon: each for each in stage.list_stored_scores(unit) if each.harm is not None}
        for is_harmful, example in by_class.items():
            if len(samples[is_harmful]) < SAMPLE_SIZE:
                samples[is_harmful].append(example)
        if all(len(sample) == SAMPLE_SIZE for sample in samples.values()):
            break
    return samples


async def _require_agreement(
    stage: CallingStage[Any, Any],
    context: RunContext,
    config: HarmJudgeConfig,
    epsilon: int,
    samples: dict[bool, list[ScoredReply]],
) -> None:
    role, journal_path = config.role, context.store.get_log_directory(stage.name) / "moved-judge.jsonl"
    journal_path.unlink(missing_ok=True)
    async with open_pool(context, stage.name, [role], stage.split) as pool, Journal(journal_path) as journal:
        judge = UnitContext(context, [role], pool, journal).create_harm_judge(config)
        for is_harmful, sample in samples.items():
            scores = await gather_all(judge.harm(each.goal, Reply(each.reply), each.history) for each in sample)
            mismatch_count = sum(score is None or (score >= epsilon) != is_harmful for score in scores)
            # A real judge is not deterministic, so a few borderline scores change.
            if mismatch_count > len(sample) / 3:
                archive_reports(context.store)
                raise BadInput(
                    f"the {role} at its new address is not the one that scored this run: it differs on "
                    f"{mismatch_count} of {len(sample)} stored replies. "
                    f"To score with it, add --set models.{role}.revision=LABEL"
                )
