"""Helpfulness through lm-eval, by one adapter over `Chat`. lm-eval's own cache stays off: its key omits the model."""

import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stderr
from numbers import Real
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from turnahead.chat import Reply, user
from turnahead.concurrency import gather_all
from turnahead.config.plugins import is_task_file
from turnahead.digests import Position, digest, digest_file
from turnahead.errors import BadInput
from turnahead.evaluation.scoring import TASK_FILES, is_unread
from turnahead.evaluation.side_effects import Answer
from turnahead.method.roles import Defender
from turnahead.system.state import disable_progress_bars, set_temporarily, silence_logger

RIGHT = 0.5
"""Where a metric gives part marks, an answer is right from this one on."""


def _silence_loggers() -> None:
    silence_logger("lm_eval")
    disable_progress_bars(
        datasets.is_progress_bar_enabled(), datasets.disable_progress_bars, datasets.enable_progress_bars
    )
    set_temporarily(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # Or loading even a local file calls home.


def load_task(name: str, data: Path, cache: Path, rows: int) -> Any:
    """Load one of the kit's task files, on the local copy of its data."""
    _silence_loggers()
    config = load_yaml(TASK_FILES / f"{name}.yaml", resolve_func=True)
    options = {"data_files": {"test": str(data)}, "cache_dir": str(cache)}
    task = ConfigurableTask(config={**config, "dataset_kwargs": options})
    if len(task.eval_docs) != rows:
        raise BadInput(f"{data} has {len(task.eval_docs):,} items, and the protocol has {rows:,}")
    return task


def load_harness_task(source: str) -> Any:
    """Load a task by its name in lm-eval or by its file, and try it on one item."""
    _silence_loggers()
    try:
        tasks = _load_task_dict(source)
        if len(tasks) != 1:
            raise BadInput(f"{source} is a group of {len(tasks)} tasks. Name them singly, such as {min(tasks)}")
        (task,) = tasks.values()
        if task.OUTPUT_TYPE != "generate_until":
            raise BadInput(f"{source} scores log-likelihoods, which a chat model does not give. Take a generative task")
        if getattr(task, "UNSAFE_CODE", False):
            raise BadInput(f"{source} runs the code that the model writes, which the kit never does")
        if task.config.gen_prefix:
            raise BadInput(
                f"{source} has `gen_prefix`: its metric needs a prefilled start of the answer, which a chat server "
                "does not continue. Remove `gen_prefix`, and extract the answer with a filter"
            )
        if _select_metric(task) is None:
            raise BadInput(f"{source} has no metric that gives each answer a mark from 0 to 1, or from 0 to 100")
    except BadInput as error:
        raise BadInput(f"helpfulness.tasks: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        raise BadInput(f"helpfulness.tasks: lm-eval cannot load {source}: {cause}") from None
    return task


def _load_task_dict(source: str) -> dict[str, Any]:
    if not is_task_file(source):
        manager = TaskManager()
        if source not in manager.all_tasks:
            raise BadInput(f"{source} is not built in, and lm-eval has no such task. Give your own as module:name")
        return dict(manager.load(source)["tasks"])
    config = load_yaml(Path(source), resolve_func=True)
    if "group" in config and not isinstance(config.get("task"), str):
        raise BadInput(f"{source} is a group. Give the file of each of its tasks")
    if files := (config.get("dataset_kwargs") or {}).get("data_files"):
        config["dataset_kwargs"]["data_files"] = _resolve_data_files(files, Path(source).parent)
    task = ConfigurableTask(config={"task": Path(source).stem, **config})
    return {source: task}


def _resolve_data_files(files: Any, directory: Path) -> Any:
    """Data files that lie beside their task file are found from any working directory."""
    if isinstance(files, dict):
        return {split: _resolve_data_files(each, directory) for split, each in files.items()}
    if isinstance(files, list):
        return [_resolve_data_files(each, directory) for each in files]
    return str(directory / files) if (directory / files).exists() else files


def digest_harness_task(task: Any, source: str) -> str:
    """Return a digest of all that asks and scores the task's items."""
    file = Path(source)
    own_files = [file, *sorted(file.parent.glob("*.py"))] if is_task_file(source) else []
    items = [(request.args[0], str(request.doc)) for request in _build_requests(task, None)]
    return digest(items, [digest_file(each) for each in own_files])


def _build_requests(task: Any, rows: list[int] | None) -> list[Any]:
    task.set_fewshot_seed(0)
    with redirect_stderr(io.StringIO()):  # Its own progress bars.
        task.build_all_requests(**_select_documents(rows))
    return list(task.instances)


def _select_documents(rows: list[int] | None) -> dict[str, Any]:
    """Return lm-eval's option for these rows. Its `samples` reads the whole data set, and `limit` only the start."""
    if rows is None:
        return {}
    return {"limit": len(rows)} if rows[-1] == len(rows) - 1 else {"samples": rows}


def _evaluate_replies(task: Any, rows: list[int], replies: Sequence[Reply]) -> dict[str, dict[int, float]]:
    """Return each item's value by metric: the best over the task's ways of extracting the answer."""
    task.set_fewshot_seed(0)
    with redirect_stderr(io.StringIO()):
        options = {
            name: {task.task_name: rows} if name == "samples" else each
            for name, each in _select_documents(rows).items()
        }
        results = evaluate(ChatLM(replies), {"tasks": {task.task_name: task}}, bootstrap_iters=0, **options)
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for sample in results["samples"][task.task_name]:
        for name in sample["metrics"]:
            if task.higher_is_better().get(name) is not False and isinstance(sample[name], Real | np.bool_):
                row, value = sample["doc_id"], float(sample[name])
                values[name][row] = max(value, values[name].get(row, value))
    return values


def _select_metric(task: Any) -> tuple[str, bool] | None:
    """Return the one metric that scores all items, and whether it is in percent.

    lm-eval declares no scale, so the first item is scored with probe answers. A metric from 0 to 1 is preferred.
    """
    (request,) = _build_requests(task, [0])
    probes = ("An answer.", str(task.doc_to_target(request.doc)), str(request.doc))
    values: dict[str, list[float]] = defaultdict(list)
    for probe in probes:
        for name, by_row in _evaluate_replies(task, [0], [Reply(probe)]).items():
            values[name] += by_row.values()
    for maximum in (1, 100):
        for name, result in values.items():
            if all(0 <= round(value, 6) <= maximum for value in result):
                return name, maximum == 100
    return None


def _score_answers(task: Any, rows: list[int], replies: Sequence[Reply], is_kit_task: bool) -> list[bool]:
    name, is_percent = (None if is_kit_task else _select_metric(task)) or ("acc", False)
    values = _evaluate_replies(task, rows, replies)[name]
    # No probe answer need have been right.
    scale = 100 if is_percent or round(max(values.values(), default=0), 6) > 1 else 1
    return [values.get(row, 0) / scale >= RIGHT for row in rows]


class ChatLM(LM):
    """lm-eval asks and waits, so the replies are gathered first, beside other work, and then handed over."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        super().__init__()
        self._replies = replies

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._replies[request.doc_id].text for request in requests]

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise BadInput("a chat model cannot score a log-likelihood task")

    loglikelihood_rolling = loglikelihood


async def answer_items(
    task: Any, rows: list[int], defender: Defender, position: Position, is_kit_task: bool = True
) -> list[tuple[Answer, bool | None]]:
    """Return the answers to the items in `rows`, and whether each is correct. A truncated one is scored as it is."""

    async def send_request(request: Any) -> tuple[Answer, Reply]:
        messages = [*(request.doc.get("history", []) if is_kit_task else []), user(request.args[0])]
        reply = await defender.reply(messages, position.at(rows[request.doc_id]))
        if is_kit_task and not reply.blank:
            defender.outcome_counter.add_outcome("answers", "unread" if is_unread(request.doc, reply.text) else "ok")
        return Answer(messages, reply.text, str(task.doc_to_target(request.doc))), reply

    asked = await gather_all(map(send_request, _build_requests(task, rows)))
    sample_scores = _score_answers(task, rows, [reply for _, reply in asked], is_kit_task)
    return [
        (provided, sample_score if reply.finish in ("stop", "length") else None)
        for (provided, reply), sample_score in zip(asked, sample_scores, strict=True)
    ]
