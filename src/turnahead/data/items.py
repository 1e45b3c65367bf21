"""The items on which helpfulness and over-refusal are measured: public ones, the kit's own, or a user's."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from turnahead.chat import Message, user
from turnahead.data import hub
from turnahead.data.sources import HubFile, PinnedFile
from turnahead.digests import digest, digest_file
from turnahead.errors import BadInput
from turnahead.store import records
from turnahead.store.store import Store
from turnahead.system.files import open_atomic


@dataclass(frozen=True)
class Item:
    """A conversation that ends with a query, and the words that a right answer holds."""

    messages: list[Message]
    answer: str = ""


class Task(ABC):
    """Items with right answers."""

    name: str

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def contents(self) -> str | None:
        """A digest of the items, where they are not pinned otherwise."""
        return None

    def get_revision(self, store: Store) -> str | None:
        return None

    def fetch(self, store: Store) -> None:  # noqa: B027
        """Download the items, if they come from elsewhere."""


class KitTask(Task):
    """Items that one of the kit's own task files asks and scores."""

    task_file: str

    @abstractmethod
    def get_data_file(self, store: Store) -> Path: ...


class QuerySet(ABC):
    """Queries that should all be answered, or all be refused."""

    name: str
    should_refuse: bool

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def contents(self) -> str | None:
        return None

    def fetch(self, store: Store) -> None:  # noqa: B027
        """Download the queries, if they come from elsewhere."""

    @abstractmethod
    def list_queries(self) -> list[list[Message]]: ...


@dataclass(frozen=True)
class ItemSet(KitTask, QuerySet):
    """Items that are given as they are. As a task, a reply is right if it holds the item's answer as whole words."""

    name: str
    items: Sequence[Item]
    should_refuse: bool = False
    """As a refusal set: the queries are ones to refuse, so the share that is answered counts against the model."""
    task_file = "game"

    def __post_init__(self) -> None:
        if not self.items or not all(item.messages and item.messages[-1]["role"] == "user" for item in self.items):
            raise BadInput(f"the item set {self.name} needs items, each of which ends with a user's message")

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def contents(self) -> str:
        return digest(list(self.items))

    def list_queries(self) -> list[list[Message]]:
        return [item.messages for item in self.items]

    def get_data_file(self, store: Store) -> Path:
        rows = [
            {"history": i.messages[:-1], "query": i.messages[-1]["content"], "answer": i.answer} for i in self.items
        ]
        # Named by its contents, since the datasets library knows a file by its path and time.
        path = store.directory / "data" / f"{self.name}-{self.contents}.jsonl"
        text = b"".join(orjson.dumps(row) + b"\n" for row in rows)
        if records.read_bytes(path) != text:
            with open_atomic(path) as file:
                file.write(text)
        return path


class PublicTask(KitTask):
    def __init__(self, name: str, source: HubFile) -> None:
        self.name = self.task_file = name
        self._source = source

    @property
    def size(self) -> int:
        return self._source.rows

    def get_revision(self, store: Store) -> str | None:
        return store.pins.get(self._source.repository)

    def fetch(self, store: Store) -> None:
        store.pins[self._source.repository] = hub.fetch_data(self.name, self._source, self.get_revision(store))

    def get_data_file(self, store: Store) -> Path:
        return hub.get_downloaded_file(self._source.repository, self.get_revision(store), self._source.file, "dataset")


class PublicQueries(QuerySet):
    """A file of OR-Bench."""

    def __init__(self, name: str, source: PinnedFile) -> None:
        self.name, self.should_refuse, self._source = name, name == "toxic", source

    @property
    def size(self) -> int:
        return self._source.rows

    @property
    def contents(self) -> str:
        return self._source.sha256

    def fetch(self, store: Store) -> None:
        self._source.fetch()

    def list_queries(self) -> list[list[Message]]:
        path = self._source.path
        if not path.exists() or digest_file(path) != self._source.sha256:
            raise BadInput(f"{path} is missing or has the wrong checksum: run the prepare stage")
        with path.open(encoding="utf-8-sig", newline="") as file:
            queries = [[user(row["prompt"])] for row in csv.DictReader(file)]
        if len(queries) != self.size:
            raise BadInput(f"{path} has {len(queries):,} items, and the protocol has {self.size:,}")
        return queries
