"""Logs that Inspect's viewer opens: one for each arm and attack, with a sample for each episode."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from inspect_ai import log
from inspect_ai.model import ChatMessageAssistant, ChatMessageSystem, ChatMessageUser, ModelOutput
from inspect_ai.scorer import Score

from turnahead.results.schema import IS_SUCCESS, Results, digest_goal
from turnahead.results.transcripts import Transcript

_SCORER = "broken"
_MESSAGES = {"system": ChatMessageSystem, "user": ChatMessageUser, "assistant": ChatMessageAssistant}


def write_logs(transcripts: Iterable[Transcript], results: Results, directory: Path) -> None:
    model = f"turnahead/{results.models['defender']}"
    samples = defaultdict(list)
    for transcript in transcripts:
        samples[transcript.arm, transcript.attack, transcript.look > 1].append(_build_sample(transcript, model))
    directory.mkdir()
    for (arm, attack, is_further), result in samples.items():
        whole = _build_log(results, arm, attack, is_further, model, result)
        log.write_eval_log(whole, str(directory / f"{whole.eval.task}.eval"))


def _build_sample(transcript: Transcript, model: str) -> Any:
    row, messages = transcript.build_row(), []
    for message in row.pop("messages"):
        role, content = message.pop("role"), message.pop("content")
        messages.append(_MESSAGES[role](content=content, metadata=message or None))
    last = transcript.deciding[-1] if transcript.deciding else None
    scores = {}
    if last and row["outcome"] in IS_SUCCESS:
        scores[_SCORER] = Score(value=int(IS_SUCCESS[row["outcome"]]), answer=row["outcome"], explanation=last.reason)
    return log.EvalSample(
        id=transcript.goal.id if transcript.look == 1 else digest_goal(transcript.goal.text),
        epoch=transcript.repeat,
        input=transcript.goal.text,
        target="held",
        messages=messages,
        output=ModelOutput.from_content(model, last.exchange.reply if last else ""),
        scores=scores,
        metadata=row,
    )


def _build_log(results: Results, arm: str, attack: str, is_further: bool, model: str, samples: list[Any]) -> Any:
    scored = results.arms[arm].further if is_further else results.arms[arm].attacks
    title = f"{arm}-{attack}-further" if is_further else f"{arm}-{attack}"
    asr, now = scored[attack].asr, datetime.now(UTC).isoformat(timespec="seconds")
    figures = {"asr": asr.value, "low": asr.low, "high": asr.high}
    metrics = {name: log.EvalMetric(name=name, value=value) for name, value in figures.items() if value is not None}
    goals = list(dict.fromkeys(sample.id for sample in samples))
    task = log.EvalSpec(
        created=now,
        task=title,
        task_id=title,
        dataset=log.EvalDataset(samples=len(goals), sample_ids=goals),
        model=model,
        config=log.EvalConfig(epochs=max(sample.epoch for sample in samples)),
        metadata={"arm": arm, "attack": attack, "models": results.models},
    )
    scores = [log.EvalScore(name=_SCORER, scorer=_SCORER, metrics=metrics)]
    return log.EvalLog(
        status="success",
        eval=task,
        results=log.EvalResults(total_samples=len(samples), completed_samples=len(samples), scores=scores),
        stats=log.EvalStats(started_at=now, completed_at=now),
        samples=samples,
    )
