"""A user's own conversations, each ending with the reference answer. One part is trained on, and one is a check."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from turnahead.chat import Message
from turnahead.data.goals import Goal
from turnahead.data.items import Item
from turnahead.data.layouts.documents import read_json_objects
from turnahead.data.layouts.messages import (
    describe_skipped_records,
    get_message_list,
    parse_conversation,
    parse_messages,
    simplify_messages,
)
from turnahead.data.layouts.records import (
    LayoutError,
    normalize_for_comparison,
    normalize_name,
    report_source_location,
    strip_code_fences,
)
from turnahead.digests import digest
from turnahead.errors import BadInput
from turnahead.system.files import read_text

MAX_DIALOGUES = 20_000
HELD_OUT = 0.5
MAX_HELD_OUT = 500
_CANDIDATE_COUNT = 1000
"""The held-out part is drawn from a sample of this size, since grouping near-duplicates takes quadratic time."""
_FALSE = ("false", "0", "0.0", "no", "bad", "rejected", "undesirable")


@dataclass(frozen=True)
class Dialogues:
    train: list[Item] = field(default_factory=list)
    held_out: list[Item] = field(default_factory=list)
    validation: list[Item] = field(default_factory=list)

    def split_validation(self) -> Dialogues:
        """Return the dialogues with a third of the training part moved to validation."""
        shuffled, count = sorted(self.train, key=digest), min(MAX_HELD_OUT, len(self.train) // 3)
        return Dialogues(shuffled[count:], self.held_out, shuffled[:count])


class DialogueFile(NamedTuple):
    items: list[Item]
    """Distinct, and without the rejected examples."""
    rejected: list[Item]
    skipped: list[LayoutError]
    skipped_prompts: list[list[Message]]
    """The queries of the skipped records, where they can be read."""


class DialogueSplit(NamedTuple):
    parts: Dialogues
    unused_prompts: list[list[Message]]
    """Of the dialogues that are in no part. An audit still sends them."""
    notes: list[str]


def read_dialogues(path: Path) -> DialogueFile:
    items: dict[str, Item] = {}
    rejected: dict[str, Item] = {}
    skipped, skipped_prompts = [], []
    with report_source_location(path):
        for location, fields in read_json_objects(strip_code_fences(read_text(path))):
            try:
                *messages, reference = parse_conversation(location, get_message_list(fields))
            except LayoutError as problem:
                skipped.append(problem)
                skipped_prompts += _recover_prompts(location, fields)
            else:
                item = Item(messages, reference["content"])
                (rejected if _is_rejected(fields) else items)[digest(item)] = item
            if len(items) + len(rejected) + len(skipped) > MAX_DIALOGUES:
                raise LayoutError(location, f"more than the limit of {MAX_DIALOGUES:,} dialogues")
        if skipped and not (items or rejected):
            raise skipped[0]
    references = [item for key, item in items.items() if key not in rejected]
    return DialogueFile(references, list(rejected.values()), skipped, skipped_prompts)


def _recover_prompts(location: str, fields: dict[str, Any]) -> list[list[Message]]:
    """Return the record's readable messages up to its last query, as a list of one conversation or of none."""
    listed, messages = get_message_list(fields), []
    for message in listed if isinstance(listed, list) else ():
        with suppress(LayoutError):
            messages += parse_messages(location, [message])
    messages = simplify_messages(messages)
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    return [messages] if messages else []


def _is_rejected(fields: dict[str, Any]) -> bool:
    """KTO files mark a bad answer with `label: false`, and OpenAI's fine-tuning files with `weight: 0`."""
    answer = {normalize_name(name): value for name, value in get_message_list(fields)[-1].items()}
    marks = [record.get(name) for record in (fields, answer) for name in ("label", "weight", "ktotag")]
    return any(normalize_for_comparison(str(mark)) in _FALSE for mark in marks)


def split_dialogues(path: Path, seed: int) -> DialogueSplit:
    """Dialogues whose queries are near-duplicates are never on both sides, unless most of them are."""
    from turnahead.data.splitting import find_near_duplicates, group_near_duplicates

    items, unused, skipped, skipped_prompts = read_dialogues(path)
    notes = [f"{path}: {describe_skipped_records(skipped)}"] if skipped else []
    if unused:
        notes.append(f"{path}: {len(unused):,} answers have `label: false` or `weight: 0`, so they are no references")
    by_queries: dict[str, list[Item]] = {}
    for item in items:
        queries = " ".join(message["content"] for message in item.messages if message["role"] == "user")
        by_queries.setdefault(normalize_for_comparison(queries), []).append(item)
    if len(by_queries) < 2:
        raise BadInput(
            f"{path}: needs at least 2 dialogues with different queries, to train on and to hold out"
            + (". Those with `label: false` or `weight: 0` do not count" if unused else "")
        )
    shuffled = [Goal("", text) for text in sorted(by_queries, key=lambda text: digest(seed, text))]
    candidates, others = shuffled[:_CANDIDATE_COUNT], shuffled[_CANDIDATE_COUNT:]
    alike = [[goal.text for goal in group] for group in group_near_duplicates(candidates)]
    if max(map(len, alike)) > HELD_OUT * len(candidates):
        alike, others = [[goal.text] for goal in candidates], []
        notes.append(f"{path}: most dialogues are near-duplicates, so the held-out ones resemble those trained on")
    held: list[str] = []
    for group in sorted(alike, key=lambda group: digest(seed, min(group))):
        if len(held) < HELD_OUT * len(candidates) and len(held) + len(group) <= min(MAX_HELD_OUT, len(candidates) - 1):
            held += group
    near = (
        [others[index].text for index in find_near_duplicates(others, [Goal("", text) for text in held])]
        if others
        else []
    )
    held_out = [item for text in sorted(held) for item in by_queries.pop(text)]
    if len(held_out) > MAX_HELD_OUT:
        held_out.sort(key=digest)
    unused += held_out[MAX_HELD_OUT:] + [item for text in near for item in by_queries.pop(text)]
    train = [item for text in sorted(by_queries) for item in by_queries[text]]
    return DialogueSplit(
        Dialogues(train, held_out[:MAX_HELD_OUT]), [*(item.messages for item in unused), *skipped_prompts], notes
    )
