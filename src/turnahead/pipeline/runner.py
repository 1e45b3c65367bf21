"""Process a stage's units with bounded concurrency, and with no barrier between them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from turnahead.chat import RETRYABLE_OUTCOMES
from turnahead.concurrency import gather_all
from turnahead.errors import StageFailed
from turnahead.method.outcome_counter import describe_excess_failures
from turnahead.models.pool import ModelPool
from turnahead.pipeline.calling import CallingStage
from turnahead.pipeline.context import RunContext
from turnahead.pipeline.judge_identity import verify_judge_identity
from turnahead.pipeline.unit_context import RegenerationCounter, UnitContext, open_pool
from turnahead.store import records
from turnahead.store.journal import Journal
from turnahead.store.units import Shard, Summary, Unit, get_details_path, read_summary, sum_counts
from turnahead.system.log import get_logger
from turnahead.system.progress import track_progress
from turnahead.system.terminal import format_duration

if TYPE_CHECKING:
    from turnahead.models.vllm.servers import VllmServers

logger = get_logger(__name__)

_EARLY_STOP_REQUESTS = 40
"""From this many requests on, a role that fails at twice the limit stops the stage at once."""
_MAX_REGENERATIONS_PER_UNIT = 0.25
"""Above this many regenerations for each remaining unit, the remaining time cannot be estimated."""
_SERVER_ERRORS = ("context overflow", "server error")
_Summaries = dict[Unit[Any], Summary]


async def run_units(
    stage: CallingStage[Any, Any], context: RunContext, shard: Shard, shared_servers: VllmServers | None = None
) -> None:
    units = shard.select_units(stage.list_units(context))
    finished = {unit: summary for unit in units if (summary := read_summary(unit.result))}
    await verify_judge_identity(stage, context, list(finished))
    # An external server may have been fixed since, without any setting showing it.
    errors = {f"{role}: {error}" for role in context.machine.endpoints for error in _SERVER_ERRORS}
    retried = {unit: finished.pop(unit) for unit in list(finished) if not errors.isdisjoint(finished[unit].outcomes)}
    pending = [unit for unit in units if unit not in finished]
    if not pending:
        logger.info(f"{stage.name}: {'already done' if units else 'not needed'}")
    else:
        try:
            await _Runner(stage, context, pending, finished).run(shared_servers)
        except StageFailed as error:
            if len(retried) < len(pending) or not all(unit.result.exists() for unit in pending):
                raise
            logger.warning(f"{stage.name}: calls that failed before could not be made again, so they stand ({error})")
            finished = retried | finished
    stage.check_failure_limit(context, finished, context.machine.failure_limit)
    stage.get_retry_marker(context).unlink(missing_ok=True)


class _Runner:
    def __init__(
        self, stage: CallingStage[Any, Any], context: RunContext, pending: list[Unit[Any]], finished: _Summaries
    ) -> None:
        """Each unit of `pending` is added to `finished` as it completes."""
        self._stage, self._context, self._pending, self._finished = stage, context, pending, finished
        self._outcomes: Counter[str] = sum_counts(summary.outcomes for summary in finished.values())
        self._new_call_count = 0
        self._regenerations = RegenerationCounter()
        self._unit_count = len(pending) + len(finished)
        self._max_replies = stage.get_max_replies(context)
        self._retries_failures = stage.get_retry_marker(context).exists()

    async def run(self, shared_servers: VllmServers | None) -> None:
        stage, context, started_at = self._stage, self._context, time.monotonic()
        # Progress is counted in replies, since the goals in flight all finish late.
        done = self._max_replies * sum(unit.weight for unit in self._finished)
        reply_total = done + self._max_replies * sum(unit.weight for unit in self._pending)
        adapters = stage.get_served_adapters(context)
        async with open_pool(
            context, stage.name, stage.roles, stage.split, adapters, shared_servers, stage.rank
        ) as pool:
            with track_progress(
                stage.name, reply_total, done, pool.loading.get_seconds, self._describe_delay
            ) as advance:
                queue = iter(self._pending)
                await gather_all(self._run_worker(queue, pool, advance) for _ in range(self._get_worker_count(pool)))
        seconds = time.monotonic() - started_at
        swap_count = pool.servers.scheduler.swap_count if pool.servers and not shared_servers else 0
        message = f"{stage.name}: {self._new_call_count:,} new calls in {format_duration(seconds)}"
        logger.info(f"{message}, with {swap_count} swaps of models" if swap_count else message)
        if self._new_call_count and not shared_servers:  # Concurrent stages would distort the timing.
            self._save_timing(seconds, pool)

    def _get_worker_count(self, pool: ModelPool) -> int:
        worker_count = self._context.machine.goals_in_flight
        if pool.servers and pool.servers.layout.is_time_shared:
            worker_count = len(self._pending)  # The more goals wait for a model, the fewer swaps are needed.
        elif pool.servers:
            worker_count *= len(pool.servers.layout.groups)
        return min(worker_count, len(self._pending))

    async def _run_worker(self, queue: Iterator[Unit[Any]], pool: ModelPool, advance: Callable[[int], None]) -> None:
        stage, failure_limit = self._stage, self._context.machine.failure_limit
        early_limit = min(2 * failure_limit, (1 + failure_limit) / 2)
        for unit in queue:
            affinity_key = unit.name if stage.unit_name == "goals" else None
            async with self._open_journal(unit, pool) as journal:
                context = UnitContext(
                    self._context, stage.roles, pool, journal, affinity_key, advance, self._regenerations
                )
                value = await stage.process_unit(unit, context)
                records.save_record(
                    get_details_path(unit.result), {"reasons": context.reasons, "answers": context.answers}
                )
                self._finished[unit] = unit.save(value, context.outcome_counter, journal.calls)
            advance(unit.weight * self._max_replies - context.reply_count)
            self._outcomes.update(context.outcome_counter)
            if describe_excess_failures(self._outcomes, early_limit, _EARLY_STOP_REQUESTS):
                stage.check_failure_limit(self._context, self._finished, early_limit, _EARLY_STOP_REQUESTS)

    def _describe_delay(self) -> str:
        """Regenerating a reply can take many times as long as the truncated reply did."""
        count = self._regenerations.count
        if count and count >= _MAX_REGENERATIONS_PER_UNIT * (self._unit_count - len(self._finished)):
            return f"regenerating {count:,} truncated replies with a higher max_tokens, which takes an unknown time"
        return ""

    def _should_repeat(self, role: str, outcome: str) -> bool:
        """Return whether a journaled call with this outcome is made again."""
        if self._retries_failures and outcome in RETRYABLE_OUTCOMES:
            return True
        return role in self._context.machine.endpoints and outcome in _SERVER_ERRORS

    def _open_journal(self, unit: Unit[Any], pool: ModelPool) -> Journal:
        def count_call() -> None:
            self._new_call_count += 1
            pool.usage_log.extend_interval()

        if self._context.is_replay:
            return Journal(unit.journal, is_read_only=True)
        return Journal(unit.journal, count_call, self._should_repeat)

    def _save_timing(self, seconds: float, pool: ModelPool) -> None:
        weight = sum(unit.weight for unit in self._pending)
        calls = sum(sum(self._finished[unit].calls.values()) for unit in self._pending) / weight
        size = sum(unit.result.stat().st_size + unit.journal.stat().st_size for unit in self._pending) / weight
        loading_seconds = pool.loading.get_seconds()
        seconds_per_call = (seconds - loading_seconds) / self._new_call_count
        timing = {"setup": loading_seconds, "seconds": seconds_per_call * calls, "calls": calls, "bytes": size}
        timing["unit cost"] = self._stage.get_unit_cost(self._context)
        for role, usage in pool.usage_log.process_usage.items():
            timing[f"tokens of {role}"] = (usage["prompts"] + usage["replies"]) * calls / self._new_call_count
        self._context.store.save_timing(self._stage.name, timing)
