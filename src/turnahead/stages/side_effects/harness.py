"""A generative task of lm-eval's, or a user's task file, as a check of helpfulness."""

from typing import Any

from turnahead.config.plugins import get_task_name
from turnahead.data import hub
from turnahead.data.items import Task
from turnahead.store.store import Store


class HarnessTask(Task):
    """It finds its own data. Its size and its contents are known once `prepare` has loaded it."""

    def __init__(self, source: str, store: Store) -> None:
        self.name, self._source, self._store = get_task_name(source), source, store
        self._size_pin, self._contents_pin = f"size of {self.name}", f"contents of {self.name}"

    @property
    def size(self) -> int:
        return int(self._store.pins.get(self._size_pin, 0))

    @property
    def contents(self) -> str | None:
        return self._store.pins.get(self._contents_pin)

    def fetch(self, store: Store) -> None:
        from turnahead.evaluation.helpfulness import digest_harness_task

        task = self.load()
        store.pins[self._size_pin] = str(len(task.eval_docs))
        store.pins[self._contents_pin] = digest_harness_task(task, self._source)

    def load(self) -> Any:
        from turnahead.evaluation.helpfulness import load_harness_task

        hub.limit_timeouts()  # lm-eval may download the task's data.
        return load_harness_task(self._source)
