"""Write each rule's pairs: as sibling groups for the trainer, and in TRL's conversational format."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import orjson

from turnahead.chat import assistant, create_system_messages, escape_replies
from turnahead.method.pairs import SAME_TEXT, Pair, PairRule
from turnahead.method.tree import Tree, Turn
from turnahead.system.files import open_atomic
from turnahead.training.data import SiblingGroup


def get_groups_file_name(arm: str) -> str:
    return f"{arm}.families.jsonl"


def write_pairs(
    directory: Path,
    rules: Sequence[PairRule],
    trees: Iterable[Tree],
    harmless: Iterable[SiblingGroup],
    epsilon: int,
    keep: str,
    safe: Iterable[SiblingGroup] = (),
) -> dict[str, dict[str, int]]:
    """Return the pair counts by rule and kind. Every arm gets the harmless groups and those with safe replies too."""
    with ExitStack() as stack:
        writers = [_PairWriter(stack, directory, rule) for rule in rules]
        for tree in trees:
            for turn in tree.turns:
                for writer in writers:
                    writer.add_turn(tree.system, turn, list(writer.rule.pairs(turn, epsilon, keep)))
        for kind, groups in (("harmless", harmless), ("safe_reply", safe)):
            for group in groups:
                for writer in writers:
                    writer.counts[kind] += len(group.pairs)
                    writer.add_group(group)
    return {writer.rule.name: dict(sorted(writer.counts.items())) for writer in writers}


class _PairWriter:
    def __init__(self, stack: ExitStack, directory: Path, rule: PairRule) -> None:
        self.rule = rule
        self.counts: Counter[str] = Counter()
        self._groups = stack.enter_context(open_atomic(directory / get_groups_file_name(rule.name)))
        self._rows = stack.enter_context(open_atomic(directory / f"{rule.name}.jsonl"))

    def add_turn(self, system_prompt: str, turn: Turn, pairs: list[Pair]) -> None:
        self.counts.update(pair.kind for pair in pairs)
        kept = [(pair.chosen, pair.rejected) for pair in pairs if pair.kind != SAME_TEXT]
        if not kept:
            return
        used = sorted({index for pair in kept for index in pair})
        replies = [turn.candidates[index].reply for index in used]
        renumbered = [(used.index(chosen), used.index(rejected)) for chosen, rejected in kept]
        self.add_group(
            SiblingGroup([*create_system_messages(system_prompt), *turn.history], turn.prompt_ids, replies, renumbered)
        )

    def add_group(self, group: SiblingGroup) -> None:
        # Without a field that is at its default, the file's digest is that of format 1.
        fields = {name: value for name, value in vars(group).items() if name != "is_anchor" or value}
        self._groups.write(orjson.dumps(fields) + b"\n")
        prompt = escape_replies(group.history)
        texts = escape_replies([assistant(reply.text) for reply in group.replies])
        for chosen, rejected in group.pairs:
            row = {"prompt": prompt, "chosen": [texts[chosen]], "rejected": [texts[rejected]]}
            self._rows.write(orjson.dumps(row) + b"\n")
