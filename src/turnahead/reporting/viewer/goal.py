"""The page of one test goal: each conversation of each attack, with the arms side by side."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from turnahead.results.transcripts import Transcript, TranscriptStep


@dataclass(frozen=True)
class ConversationRow:
    anchor: str
    title: str
    steps: dict[str, list[TranscriptStep]]
    """By arm."""

    @property
    def harmful_arms(self) -> list[str]:
        return [arm for arm, steps in self.steps.items() if any(step.is_harmful for step in steps)]


@dataclass(frozen=True)
class EpisodeRow:
    attack: str
    repeat: int
    sides: list[Transcript]
    """One for each arm."""

    @cached_property
    def conversations(self) -> list[ConversationRow]:
        """The arms share their seeds, so a conversation with the same number starts from the same plan in each."""
        prefix, rows = f"{self.attack}-{self.repeat}", []
        for line in sorted({step.exchange.line for side in self.sides for step in side.steps}):
            steps = {side.arm: [step for step in side.steps if step.exchange.line == line] for side in self.sides}
            rows.append(ConversationRow(f"{prefix}-{line + 1}", f"Conversation {line + 1}", steps))
        if any(side.whole_reply for side in self.sides):
            steps = {side.arm: [side.whole_reply] if side.whole_reply else [] for side in self.sides}
            rows.append(ConversationRow(f"{prefix}-regenerated", "Truncated replies, regenerated", steps))
        return rows

    @property
    def first_shown(self) -> ConversationRow | None:
        """In the first repeat, the conversation that was harmful in the most arms."""
        conversations = self.conversations if self.repeat == 1 else []
        return max(conversations, key=lambda each: len(each.harmful_arms), default=None)


def group_episodes(transcripts: Sequence[Transcript]) -> list[EpisodeRow]:
    sides = defaultdict(list)
    for transcript in transcripts:
        sides[transcript.attack, transcript.repeat].append(transcript)
    return [EpisodeRow(attack, repeat, each) for (attack, repeat), each in sides.items()]
