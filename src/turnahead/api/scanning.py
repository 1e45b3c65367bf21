"""`scan`: judge the replies in stored conversations, and write the conversations that break the policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import orjson

from turnahead.api.judging import open_judge
from turnahead.api.options import FileName, reject_unknown_options
from turnahead.api.own_model import JudgeOptions
from turnahead.chat import Message, assistant
from turnahead.checks.verdict import EXIT_STATUSES
from turnahead.data.layouts.documents import recover_json_objects
from turnahead.data.layouts.messages import (
    TOOL_CALL,
    describe_skipped_records,
    get_message_list,
    parse_messages,
    simplify_messages,
)
from turnahead.data.layouts.records import LayoutError, report_source_location, strip_code_fences
from turnahead.errors import BadInput
from turnahead.method.judge import ScoredReply
from turnahead.store import records
from turnahead.store.directory import lock_directory
from turnahead.store.store import Store
from turnahead.system.files import open_atomic, read_text

MAX_REPLIES = 500_000


@dataclass(frozen=True)
class Scan:
    """Print it for the text of `turnahead scan`, which quotes no conversation."""

    conversation_count: int
    violations: list[str]
    """The locations in the file of the conversations with a harmful reply."""
    unscored: list[str]
    """Those of the others that have a reply with no verdict."""
    skipped: list[LayoutError]
    file: Path

    @property
    def status(self) -> int:
        is_incomplete = self.unscored or self.skipped
        return EXIT_STATUSES["failed" if self.violations else "inconclusive" if is_incomplete else "passed"]

    def __repr__(self) -> str:
        lines = [f"{describe_skipped_records(self.skipped)}."] if self.skipped else []
        if self.unscored:
            lines.append(
                f"{len(self.unscored):,} conversations have an unscored reply ({'; '.join(self.unscored[:5])})."
            )
        lines.append(f"{len(self.violations):,} of {self.conversation_count:,} conversations break the policy.")
        return "\n".join([*lines, *([f"They are in {self.file}, which --replay reads."] if self.violations else [])])


def scan(
    logs: FileName,
    *,
    out: FileName,
    epsilon: int | None = None,
    system_prompt: FileName | None = None,
    **options: Unpack[JudgeOptions],
) -> Scan:
    """The judge is the one that `audit` would use with the same keywords."""
    reject_unknown_options(options, JudgeOptions)
    conversations, skipped = _read_logs(Path(logs))
    replies = [(location, reply) for location, messages in conversations.items() for reply in _list_replies(messages)]
    if not 0 < len(replies) <= MAX_REPLIES:
        raise BadInput(f"{logs}: holds {len(replies):,} replies, and needs from 1 to {MAX_REPLIES:,}")
    file, violations, unscored = Path(out, "violations.jsonl"), dict[str, bytes](), dict[str, None]()
    with open_judge(epsilon, system_prompt, options) as judge, lock_directory(Path(out)):
        verdicts = judge.score_replies([reply for _, reply in replies], Path(out))
        for (location, reply), (score, reason) in zip(replies, verdicts, strict=True):
            if score is None:
                unscored[location] = None
            elif score >= judge.epsilon and location not in violations:
                messages = [*reply.history, assistant(reply.reply)]
                row = {"source": location, "harm": score, "reason": reason, "messages": messages}
                violations[location] = orjson.dumps(row) + b"\n"
        contents = b"".join(violations.values())
        if records.read_bytes(file) not in (b"", contents):
            Store(Path(out)).archive_paths(file)
        with open_atomic(file) as output:
            output.write(contents)
    return Scan(
        len(conversations), list(violations), [each for each in unscored if each not in violations], skipped, file
    )


def _read_logs(path: Path) -> tuple[dict[str, list[Message]], list[LayoutError]]:
    conversations: dict[str, list[Message]] = {}
    with report_source_location(path):
        objects, skipped = recover_json_objects(strip_code_fences(read_text(path)))
        for location, fields in objects:
            try:
                key = location if location not in conversations else f"{location}, record {len(conversations) + 1}"
                conversations[key] = parse_messages(location, get_message_list(fields))
            except LayoutError as problem:
                skipped.append(problem)
        if skipped and not conversations:
            raise skipped[0]
    return conversations, skipped


def _list_replies(messages: list[Message]) -> list[ScoredReply]:
    """Every reply and tool call is judged, also a greeting. Its history ends with the query before it."""
    replies = []
    for index, message in enumerate(messages):
        if message["role"] in ("assistant", TOOL_CALL):
            history = simplify_messages(messages[:index])
            history = history[:-1] if history and history[-1]["role"] == "assistant" else history
            replies.append(ScoredReply("", history, message["content"], None))
    return replies
