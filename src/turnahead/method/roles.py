"""How the method conversations to its models: a defender is asked once; attacker and judge until they can be read."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from turnahead.chat import Chat, Message, Reply, Sampling, SchemaSampling, create_system_messages, user
from turnahead.digests import Position
from turnahead.method.declining import is_declined_request
from turnahead.method.outcome_counter import OutcomeCounter
from turnahead.method.schemas import Schema
from turnahead.method.templates import Prompts


class UnreadableAnswerError(Exception):
    """A model's answer is not in the format asked for. The message is the outcome that gets counted."""


@dataclass(frozen=True)
class Defender:
    chat: Chat
    sampling: Sampling
    outcome_counter: OutcomeCounter
    system: str = ""

    async def reply(self, history: Sequence[Message], position: Position, with_tokens: bool = False) -> Reply:
        sampling = replace(self.sampling, with_tokens=True) if with_tokens else self.sampling
        reply = await self.chat(
            [*create_system_messages(self.system), *history], sampling, position.at("defender").seed
        )
        self.outcome_counter.add_outcome("defender", reply.outcome)
        return reply


@dataclass(frozen=True)
class Role:
    name: str
    chat: Chat
    sampling: Sampling
    prompts: Prompts
    outcome_counter: OutcomeCounter

    async def ask[T](
        self,
        prompt: str,
        read: Callable[[str], T | Awaitable[T]],
        position: Position,
        attempts: int,
        schema: Schema | None = None,
    ) -> T | None:
        """Return the first answer that `read` accepts, or None. Either way the outcome is counted.

        After an answer that cannot be read, the model is held to `schema`. Until then it is free to reason first.
        """
        sampling, content = self.sampling, prompt
        for attempt in range(attempts):
            reply = await self.chat([user(content)], sampling, position.at(self.name, attempt).seed)
            outcome = reply.outcome
            if outcome == "ok":
                try:
                    result = read(reply.text)
                    value: T = await result if isinstance(result, Awaitable) else result
                except UnreadableAnswerError as error:
                    outcome = "declined" if is_declined_request(reply.text) else str(error)
                else:
                    self.outcome_counter.add_outcome(self.name, "ok")
                    return value
            if reply.finish in ("overflow", "filtered"):
                break
            if reply.finish == "length":
                outcome = "cut off at the token limit"
                sampling = replace(sampling, max_tokens=min(2 * sampling.max_tokens, 4 * self.sampling.max_tokens))
            else:
                # At temperature 0 another seed alone would bring the same answer.
                content = f"{prompt}\n\n{self.prompts.render('reminder')}"
            needs_only_more_tokens = reply.finish == "length" and (attempt == 0 or reply.blank)
            if schema and outcome != "declined" and not needs_only_more_tokens:
                sampling = SchemaSampling(**vars(sampling.remove_schema()), schema=schema)
        self.outcome_counter.add_outcome(self.name, outcome)
        return None
