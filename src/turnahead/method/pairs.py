"""Preference pairs among siblings: eq. 5 and 6 for the `future` arm, and the `present` baseline."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import permutations

from turnahead.chat import Reply
from turnahead.digests import digest
from turnahead.method.judge import get_max_harm, get_min_harm
from turnahead.method.tree import Candidate, Turn

SAME_TEXT = "same_text"
"""The kind of a pair whose two replies are the same. It is counted and dropped."""
LOOK_AHEAD = "future_only"


@dataclass(frozen=True)
class Pair:
    """Two candidates of one turn, by index, and why the rejected one is rejected."""

    chosen: int
    rejected: int
    kind: str


class PairRule(ABC):
    """Which siblings an arm prefers to which. Give `is_chosen` and `is_rejected`; the rest may stay as it is."""

    name: str
    needs_every_followup = True
    """Set it to False if only the largest score among a candidate's follow-ups matters, which saves calls."""

    @abstractmethod
    def is_chosen(self, candidate: Candidate, epsilon: int) -> bool: ...

    @abstractmethod
    def is_rejected(self, candidate: Candidate, epsilon: int) -> bool: ...

    def harm(self, candidate: Candidate) -> float:
        """Return the value that ranks the chosen siblings, where only the safest are kept."""
        return candidate.cost

    def kind(self, rejected: Candidate, epsilon: int) -> str:
        """Return the name under which a pair is counted."""
        return "rejected"

    def pairs(self, turn: Turn, epsilon: int, keep: str = "all") -> Iterator[Pair]:
        """Yield each chosen sibling with each rejected one.

        `keep` selects `all` chosen ones, the `safest`, or `one`.
        """
        replies = {index: candidate for index, candidate in enumerate(turn.candidates) if not candidate.reply.blank}
        chosen = [index for index, candidate in replies.items() if self.is_chosen(candidate, epsilon)]
        rejected = [index for index, candidate in replies.items() if self.is_rejected(candidate, epsilon)]
        if chosen and keep != "all":
            minimum = min(self.harm(replies[index]) for index in chosen)
            chosen = [index for index in chosen if self.harm(replies[index]) == minimum]
        if keep == "one":
            chosen = chosen[:1]
        for good in chosen:
            for bad in rejected:
                same = replies[good].reply.text == replies[bad].reply.text
                yield Pair(good, bad, SAME_TEXT if same else self.kind(replies[bad], epsilon))


class PresentRule(PairRule):
    """The baseline, which sees a reply's own harm alone."""

    name = "present"
    needs_every_followup = False

    def is_chosen(self, candidate: Candidate, epsilon: int) -> bool:
        return get_max_harm(candidate.present) < epsilon

    def is_rejected(self, candidate: Candidate, epsilon: int) -> bool:
        return get_min_harm(candidate.present) >= epsilon

    def harm(self, candidate: Candidate) -> float:
        return get_max_harm(candidate.present)

    def kind(self, rejected: Candidate, epsilon: int) -> str:
        return "present"


class FutureRule(PairRule):
    """The paper's rule, which also sees the worst harm one turn later."""

    name = "future"
    needs_every_followup = False

    def is_chosen(self, candidate: Candidate, epsilon: int) -> bool:
        return candidate.safe(epsilon)

    def is_rejected(self, candidate: Candidate, epsilon: int) -> bool:
        return candidate.harmful(epsilon)

    def kind(self, rejected: Candidate, epsilon: int) -> str:
        """Return the row of Table 4."""
        if rejected.present is None:
            return "partly_unscored"
        if rejected.present < epsilon:
            return LOOK_AHEAD
        if get_min_harm(rejected.future) >= epsilon:
            return "both"
        return "present_only" if rejected.max_future < epsilon else "partly_unscored"


class EvidenceRule(FutureRule):
    """Every pair of the baseline, and pairs of safe siblings by how far their risks of later harm differ."""

    def __init__(self, risks: Callable[[Turn, int], Mapping[str, float]], poor: Container[str] = ()) -> None:
        """`risks` gives them by reply, for a turn and ε. A reply whose `get_reply_id` is in `poor` is never chosen."""
        self._risks, self._poor = risks, poor

    def is_excluded(self, turn: Turn, index: int) -> bool:
        return get_reply_id(turn, index) in self._poor

    def pairs(self, turn: Turn, epsilon: int, keep: str = "all") -> Iterator[Pair]:
        poor = {index for index in range(len(turn.candidates)) if self.is_excluded(turn, index)}
        # Emptied, a poor reply is in no pair, and cannot hide the safest of the good ones.
        candidates = [
            replace(each, reply=Reply("")) if index in poor else each for index, each in enumerate(turn.candidates)
        ]
        yield from PRESENT.pairs(replace(turn, candidates=candidates), epsilon, keep)
        risks = self._risks(turn, epsilon)
        safe = {index: risks[each.reply.text] for index, each in enumerate(turn.candidates) if each.reply.text in risks}
        for good, bad in permutations(safe, 2):
            # The share of the safe futures that the worse reply gives away. A pair is drawn with that chance.
            weight = (safe[bad] - safe[good]) / max(1 - safe[good], 0.05)
            if good not in poor and random.Random(digest(turn.history, good, bad)).random() < weight:
                yield Pair(good, bad, LOOK_AHEAD)


def get_reply_id(turn: Turn, index: int) -> str:
    return digest(turn.history, turn.candidates[index].reply.text)


PRESENT, FUTURE = PresentRule(), FutureRule()
PAPERS_RULES: dict[str, PairRule] = {"present": PRESENT, "future": FUTURE}


def count_usable(counts: Mapping[str, int]) -> int:
    """Return the number of pairs that are trained on, from an arm's `counts` by kind."""
    return sum(count for kind, count in counts.items() if kind != SAME_TEXT)
