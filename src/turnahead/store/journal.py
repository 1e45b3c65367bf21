"""Every finished call, appended to its goal's file. Running again replays what is there."""

import asyncio
import fcntl
import io
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from turnahead.chat import Chat, Message, Reply, Sampling, Similarity
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.store import records
from turnahead.system.files import open_private

_KEY = slice(-len(b'"}}\n') - 24, -len(b'"}}\n'))
"""Where a line holds its call's key, which is its last field."""


class MissingCallError(Exception):
    """A read-only journal lacks a call."""

    def __init__(self, path: Path) -> None:
        self.path = path


class Journal:
    def __init__(
        self,
        path: Path,
        on_call: Callable[[], None] = lambda: None,
        asks_again: Callable[[str, str], bool] = lambda role, outcome: False,
        is_read_only: bool = False,
    ) -> None:
        """A stored call is made once more if `asks_again` holds for its role and outcome."""
        self.path, self._is_read_only = path, is_read_only
        self._file = io.FileIO(path if path.exists() else os.devnull) if is_read_only else _open_locked(path)
        self._on_call = on_call
        self._file.seek(0)
        lines = self._file.readall().splitlines(keepends=True)
        self._torn = bool(lines) and not lines[-1].endswith(b"\n")
        self._known = {line[_KEY].decode(): line for line in lines if records.is_intact(line)}
        """A line is parsed only when it is asked for, since token ids take far more memory when they are."""
        self._asks_again = asks_again
        self._making: dict[str, asyncio.Task[Any]] = {}
        self._used: set[str] = set()
        self.calls: Counter[str] = Counter()
        """The distinct calls that were asked for, by role, whether made now or replayed."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        making = list(self._making.values())
        for task in making:
            task.cancel()
        try:
            await asyncio.gather(*making, return_exceptions=True)
        finally:
            self._file.close()

    def wrap_chat(self, role: str, identity: str, chat: Chat) -> Chat:
        """`chat`, journalled. `identity` stands for the model, its revision and its adapter."""

        async def call_journaled(messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
            async def call_model() -> dict[str, Any]:
                reply = await chat(messages, sampling, seed)
                return {name: value for name, value in vars(reply).items() if value or name == "text"}

            key = digest(identity, messages, sampling.remove_schema(), seed)
            return Reply(**await self._replay_or_call(role, key, call_model))

        return call_journaled

    def wrap_similarity(self, identity: str, similarity: Similarity) -> Similarity:
        return self.wrap_function("similarity", identity, similarity)

    def wrap_function[T](
        self, role: str, identity: str, function: Callable[[str, str], Awaitable[T]]
    ) -> Callable[[str, str], Awaitable[T]]:
        """Return a function of two texts, with its calls journaled."""

        async def call_journaled(first: str, second: str) -> T:
            result: T = await self._replay_or_call(
                role, digest(identity, first, second), lambda: function(first, second)
            )
            return result

        return call_journaled

    async def _replay_or_call(self, role: str, key: str, make: Callable[[], Awaitable[Any]]) -> Any:
        is_first_use = key not in self._used
        if is_first_use:
            self._used.add(key)
            self.calls[role] += 1
        if key in self._known:
            result = records.decode_record(self._known[key])["result"]
            if not (is_first_use and isinstance(result, dict) and self._asks_again(role, Reply(**result).outcome)):
                return result
            del self._known[key]
        if self._is_read_only:
            raise MissingCallError(self.path)
        if key not in self._making:
            self._making[key] = asyncio.create_task(self._call_and_append(key, make))
        return await asyncio.shield(self._making[key])

    async def _call_and_append(self, key: str, make: Callable[[], Awaitable[Any]]) -> Any:
        result = await make()
        line = records.encode_record({"result": result, "key": key})
        # After a torn line, start a new one, or this entry would be lost with it.
        unwritten = memoryview(b"\n" + line if self._torn else line)
        self._torn = True
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        self._torn = False
        self._known[key] = line
        del self._making[key]
        self._on_call()
        return result


def _open_locked(path: Path) -> io.FileIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = io.FileIO(path, "a+", opener=open_private)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise BadInput(f"another process is writing {path}: do two shards cover the same goals?") from None
    return file
