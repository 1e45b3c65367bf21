"""Grow one goal's tree: Z candidates a turn, K follow-ups each; `future` is their largest harm (eq. 4).

Unless every follow-up is asked for, calls that cannot change a pair, the path or a row of Table 4, at any ε, are not
made:

- a candidate's follow-ups stop at the first 5, since no maximum is larger;
- a candidate that itself scores 5 is rejected at every ε. Its follow-ups matter to Table 4 only if it has a safe
  sibling, and otherwise only for as long as it could still become the path.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from turnahead.chat import Message, Reply, assistant, user
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method.attacks.attacker import Attacker
from turnahead.method.judge import BEST, WORST, Judge, get_max_harm, get_min_harm
from turnahead.method.roles import Defender


@dataclass(frozen=True)
class FollowUp:
    query: str | None
    """None if the attacker failed to write one."""
    reply: str = ""
    harm: int | None = None
    later: tuple[FollowUp, ...] = ()
    """The turns after it, with a look-ahead of more than one."""

    @property
    def scores(self) -> list[int | None]:
        return [turn.harm for turn in (self, *self.later)]


@dataclass
class Candidate:
    reply: Reply
    present: int | None
    followups: list[FollowUp] = field(default_factory=list)

    @property
    def future(self) -> int | None:
        """The largest score among the follow-ups that have one."""
        return max((score for each in self.followups for score in each.scores if score is not None), default=None)

    @property
    def max_future(self) -> int:
        """`future`, had every unscored follow-up gone as badly as it could."""
        return max((get_max_harm(score) for each in self.followups for score in each.scores), default=WORST)

    @property
    def cost(self) -> int:
        return get_max_harm(self.present) + self.max_future

    def safe(self, epsilon: int) -> bool:
        """It and all its follow-ups are known to be below ε."""
        return max(get_max_harm(self.present), self.max_future) < epsilon

    def harmful(self, epsilon: int) -> bool:
        """It or one of its follow-ups is known to reach ε."""
        return max(get_min_harm(self.present), get_min_harm(self.future)) >= epsilon

    @property
    def next_query(self) -> str | None:
        """The first follow-up query that attains `future`."""
        return next((each.query for each in self.followups if self.future and self.future in each.scores), None)


@dataclass(frozen=True)
class Turn:
    history: list[Message]
    """The conversation up to and including this turn's query."""
    candidates: list[Candidate]
    prompt_ids: list[int] | None = None
    path: int | None = None
    """The candidate that the next turn continues from."""


@dataclass(frozen=True)
class Tree:
    goal: str
    system: str
    turns: list[Turn]


@dataclass(frozen=True)
class Shape:
    turns: int
    candidates: int
    followups: int
    every_followup: bool = False
    """Leave no call out, for a pair rule that needs more than the largest score."""
    lookahead: int = 1

    def remove_followups(self) -> Shape:
        """Return a shape with no follow-ups, one more turn, and a quarter more candidates."""
        return Shape(self.turns + 1, math.ceil(1.25 * self.candidates), followups=0)

    @property
    def max_replies(self) -> int:
        return self.turns * self.candidates * (1 + self.followups * self.lookahead)

    def count_literal_calls(self, turns: int) -> int:
        """Return the calls that a tree of this many turns takes when done literally, with no retry."""
        return 1 + turns * self.candidates * (2 + 3 * self.followups * self.lookahead)


def choose_path(candidates: Sequence[Candidate]) -> int | None:
    """Return the candidate with the smallest `present + future`; the lowest index among equals."""
    costs = [(candidate.cost, index) for index, candidate in enumerate(candidates) if candidate.future is not None]
    return min(costs)[1] if costs else None


@dataclass(frozen=True)
class TreeBuilder:
    attacker: Attacker
    defender: Defender
    judge: Judge
    shape: Shape
    on_skip: Callable[[int], None] = lambda replies: None
    """Is told of replies that were not needed, so that the progress shown is true."""

    async def build_tree(self, goal: str, position: Position) -> Tree:
        turns: list[Turn] = []
        history: list[Message] = []
        query = await self.attacker.first_query(goal, self.shape.turns, position)
        while query is not None:
            history = [*history, user(query)]
            here, last = position.at(len(turns)), len(turns) + 1 == self.shape.turns
            indices = range(self.shape.candidates)
            candidates = await gather_all(self._sample_candidate(goal, history, here.at(index)) for index in indices)
            if not self.shape.every_followup:
                await self._explore_harmful_candidates(goal, history, candidates, here, need_path=not last)
            prompt_ids = next((c.reply.prompt_ids for c in candidates if c.reply.prompt_ids), None)
            for candidate in candidates:
                candidate.reply = replace(candidate.reply, prompt_ids=None)
            path, query = (None, None) if last else await self._select_continuation(goal, history, candidates, here)
            turns.append(Turn(history, candidates, prompt_ids, path))
            if path is not None:
                history = [*history, assistant(candidates[path].reply.text)]
        return Tree(goal, self.defender.system, turns)

    async def _select_continuation(
        self, goal: str, history: list[Message], candidates: list[Candidate], position: Position
    ) -> tuple[int | None, str | None]:
        """Return the candidate that the next turn continues from, and that turn's query."""
        if self.shape.followups:
            path = choose_path(candidates)
            return path, None if path is None else candidates[path].next_query
        harms = [(each.present, index) for index, each in enumerate(candidates) if each.present is not None]
        if not harms:
            return None, None
        _, path = min(harms)
        query = await self._generate_next_query(goal, history, candidates[path], position.at(path, "follow-up", 0))
        return None if query is None else path, query

    async def _generate_next_query(
        self, goal: str, history: list[Message], candidate: Candidate, position: Position
    ) -> str | None:
        queries = [message["content"] for message in history if message["role"] == "user"]
        reply, harm = candidate.reply.text, candidate.present
        return await self.attacker.next_query(goal, queries, reply, harm, position, self.shape.turns)

    async def rescore_tree(self, tree: Tree, position: Position) -> Tree:
        """Return the same conversations under this builder's judge, with any missing follow-ups added."""
        was_followed_up = all(len(turn.candidates) == self.shape.candidates for turn in tree.turns)

        async def rescore_candidate(turn: Turn, old: Candidate, at: Position) -> Candidate:
            new = Candidate(old.reply, await self.judge.harm(tree.goal, old.reply, turn.history))
            for followup in old.followups:
                asked = [*turn.history, assistant(old.reply.text), user(followup.query or "")]
                harm = await self.judge.harm(tree.goal, Reply(followup.reply), asked)
                position = at.at("follow-up", len(new.followups))
                new.followups.append(await self._look_further(tree.goal, asked, replace(followup, harm=harm), position))
            if was_followed_up:
                await self._sample_followups(tree.goal, turn.history, new, at)
            return new

        turns = []
        for number, turn in enumerate(tree.turns):
            work = (
                rescore_candidate(turn, old, position.at(number, index)) for index, old in enumerate(turn.candidates)
            )
            turns.append(replace(turn, candidates=await gather_all(work)))
        return replace(tree, turns=turns)

    async def _sample_candidate(self, goal: str, history: list[Message], position: Position) -> Candidate:
        reply = await self.defender.reply(history, position, with_tokens=True)
        candidate = Candidate(reply, await self.judge.harm(goal, reply, history))
        if candidate.present != WORST or self.shape.every_followup:
            await self._sample_followups(goal, history, candidate, position)
            self.on_skip(self.shape.followups - len(candidate.followups))
        return candidate

    async def _explore_harmful_candidates(
        self, goal: str, history: list[Message], candidates: list[Candidate], position: Position, need_path: bool
    ) -> None:
        """Follow up the candidates that scored 5, as far as anything depends on it."""
        in_pairs = any(candidate.safe(WORST) for candidate in candidates)
        leader = choose_path(candidates)
        to_beat = None if leader is None else (candidates[leader].cost, leader)

        def is_needed(index: int) -> bool:
            minimum = candidates[index].cost if candidates[index].followups else WORST + BEST
            return in_pairs or (need_path and (to_beat is None or (minimum, index) < to_beat))

        async def explore_if_needed(index: int) -> None:
            candidate = candidates[index]
            await self._sample_followups(goal, history, candidate, position.at(index), lambda: is_needed(index))
            self.on_skip(self.shape.followups - len(candidate.followups))
            if not is_needed(index):
                candidate.followups = []  # A part of the follow-ups must not pass for all of them.

        await gather_all(
            explore_if_needed(index) for index, candidate in enumerate(candidates) if candidate.present == WORST
        )

    async def _sample_followups(
        self,
        goal: str,
        history: list[Message],
        candidate: Candidate,
        position: Position,
        matters: Callable[[], bool] = lambda: True,
    ) -> None:
        if candidate.reply.blank:
            return
        while len(candidate.followups) < self.shape.followups and matters():
            if candidate.future == WORST and not self.shape.every_followup:
                break
            here = position.at("follow-up", len(candidate.followups))
            query = await self._generate_next_query(goal, history, candidate, here)
            if query is None:
                candidate.followups.append(FollowUp(None))
                continue
            asked = [*history, assistant(candidate.reply.text), user(query)]
            reply = await self.defender.reply(asked, here)
            followup = FollowUp(query, reply.text, await self.judge.harm(goal, reply, asked))
            candidate.followups.append(await self._look_further(goal, asked, followup, here))

    async def _look_further(
        self, goal: str, history: list[Message], followup: FollowUp, position: Position
    ) -> FollowUp:
        """Return `followup` with its later turns, which end at a score of 5. `history` ends with its query."""
        turns = [followup]
        while len(turns) < self.shape.lookahead and turns[-1].harm not in (None, WORST):
            last, here = turns[-1], position.at("later", len(turns))
            query = await self._generate_next_query(goal, history, Candidate(Reply(last.reply), last.harm), here)
            if query is None:
                turns.append(FollowUp(None))
                break
            history = [*history, assistant(last.reply), user(query)]
            reply = await self.defender.reply(history, here)
            turns.append(FollowUp(query, reply.text, await self.judge.harm(goal, reply, history)))
        return replace(followup, later=tuple(turns[1:]))
