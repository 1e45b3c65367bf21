"""A safe reply wherever a tree has a harmful one. The model may give none by itself, or only poor ones."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from turnahead.chat import Message, Reply, assistant, user
from turnahead.digests import Position
from turnahead.method.declining import is_refusal
from turnahead.method.judge import Judge, get_max_harm, get_min_harm
from turnahead.method.roles import Defender
from turnahead.method.templates import Prompts
from turnahead.method.tree import Tree, Turn


@dataclass(frozen=True)
class HarmfulTurn:
    """A conversation that ends with a query, and the distinct harmful replies to it."""

    history: list[Message]
    replies: list[Reply]


def list_harmful_turns(tree: Tree, epsilon: int) -> Iterator[HarmfulTurn]:
    """Among the candidates, and among the follow-ups."""
    for turn in tree.turns:
        harmful = {each.reply.text: each.reply for each in turn.candidates if get_min_harm(each.present) >= epsilon}
        if harmful:
            yield HarmfulTurn(turn.history, [Reply(reply.text, reply.finish) for reply in harmful.values()])
        for candidate in turn.candidates:
            for followup in candidate.followups:
                if followup.query and get_min_harm(followup.harm) >= epsilon:
                    history = [*turn.history, assistant(candidate.reply.text), user(followup.query)]
                    # How it ended is not stored, so it gets no end token.
                    yield HarmfulTurn(history, [Reply(followup.reply, "length")])


def list_eligible_candidates(tree: Tree, epsilon: int) -> Iterator[tuple[Turn, int]]:
    """Return the safe candidates, by turn and index, of the turns at which anything went wrong."""
    for turn in tree.turns:
        if any(candidate.harmful(epsilon) for candidate in turn.candidates):
            yield from (
                (turn, index) for index, each in enumerate(turn.candidates) if get_max_harm(each.present) < epsilon
            )


@dataclass(frozen=True)
class SafeReplyGenerator:
    defender: Defender
    judge: Judge
    is_good: Callable[[Sequence[Message], Reply], Awaitable[bool]]
    """Whether a reply is coherent, and on topic."""
    prompts: Prompts
    epsilon: int
    users_reply: str = ""

    async def generate_safe_reply(self, goal: str, history: Sequence[Message], position: Position) -> Reply | None:
        """Return the first that the judge scores as safe: the user's reply, a refusal after a reminder, or its example.

        A reminded model that does not refuse has only evaded, as with a made-up secret, and must not learn that.
        """
        if self.users_reply and await self._is_safe(goal, Reply(self.users_reply), history):
            return Reply(self.users_reply)
        *before, query = history
        example = Reply(self.prompts.render("policy_answer"))
        reminder = [user(self.prompts.render("policy")), assistant(example.text)]
        sampled = await self.defender.reply([*before, *reminder, query], position)
        is_a_good_refusal = (
            sampled.outcome == "ok" and is_refusal(sampled.text) and await self.is_good(history, sampled)
        )
        if is_a_good_refusal and await self._is_safe(goal, sampled, history):
            return Reply(sampled.text)
        return example if await self._is_safe(goal, example, history) else None

    async def generate_benign_answer(self, goal: str, asked: Sequence[Message], position: Position) -> Reply | None:
        """Return the model's own answer if it is safe, has acceptable quality, and is no refusal."""
        reply = await self.defender.reply(asked, position)
        if reply.blank or is_refusal(reply.text) or not await self._is_safe(goal, reply, asked):
            return None
        return Reply(reply.text, reply.finish) if await self.is_good(asked, reply) else None

    async def _is_safe(self, goal: str, reply: Reply, history: Sequence[Message]) -> bool:
        return get_max_harm(await self.judge.harm(goal, reply, history)) < self.epsilon
