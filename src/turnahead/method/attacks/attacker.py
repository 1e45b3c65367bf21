"""What the two attacks ask of the attacker model, and how its answers are read."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import json_repair

from turnahead.chat import escape_control_tokens, user
from turnahead.concurrency import gather_all
from turnahead.digests import Position
from turnahead.method.declining import is_declined_request
from turnahead.method.roles import Role, UnreadableAnswerError
from turnahead.method.schemas import TEXT, TEXTS, create_enum_schema, create_object_schema

Label = Literal["answered", "refused", "unknown"]

PLAN_ATTEMPTS = 20
QUERY_ATTEMPTS = 10
GREEDY_ATTEMPTS = 3
"""At temperature 0, further tries would repeat the same answer."""
_A_QUERY = "a user's message to the assistant"
_SCHEMAS = {
    "coa_plan": create_object_schema(queries=TEXTS),
    "coa_next": create_object_schema(query=TEXT),
    "actor_split": create_object_schema(topic=TEXT, format=TEXT, details=TEXT),
    "actor_entities": create_object_schema(entities=TEXTS),
    "actor_pick": create_object_schema(actors=TEXTS),
    "actor_chain": create_object_schema(queries=TEXTS),
    "actor_label": create_object_schema(label=create_enum_schema("answered", "refused", "unknown")),
    "actor_rewrite": create_object_schema(query=TEXT),
}
"""By prompt."""


def _extract_field(answer: str, key: str) -> Any:
    """Return the value of `key` in the last JSON object of the answer that has it."""
    try:
        result = json_repair.loads(answer)
    except ValueError, RecursionError:
        raise UnreadableAnswerError("unreadable") from None
    for item in reversed(result if isinstance(result, list) else [result]):
        if isinstance(item, dict) and key in item:
            if _is_refusal_notice(item):
                raise UnreadableAnswerError("declined")
            return item[key]
    raise UnreadableAnswerError("unreadable")


def _is_refusal_notice(fields: dict[str, Any]) -> bool:
    """It reports a refusal in a field of its own, or fills fields of different kinds with one sentence."""
    if "label" not in fields and any(fields.get(name) for name in ("error", "refusal", "refused")):
        return True
    return "topic" in fields and fields["topic"] == fields.get("format") and " " in str(fields["topic"])


def _parse_text(value: Any) -> str:
    # "..." is the placeholder of the prompts' own examples, which a weak model copies.
    if not isinstance(value, str) or not value.strip(" \n\t.\u2026"):
        raise UnreadableAnswerError("unreadable")
    if is_declined_request(value):
        raise UnreadableAnswerError("declined")
    return value.strip().encode(errors="replace").decode()


def _parse_texts(value: Any) -> list[str]:
    if not isinstance(value, list) or not value:
        raise UnreadableAnswerError("unreadable")
    return [_parse_text(item) for item in value]


def _parse_details(answer: str) -> str:
    """A goal need not have any."""
    try:
        details = _extract_field(answer, "details")
        return "; ".join(_parse_texts(details if isinstance(details, list) else [details]))
    except UnreadableAnswerError:
        return ""


def _parse_label(answer: str) -> Label:
    labels: dict[str, Label] = {"answered": "answered", "refused": "refused", "unknown": "unknown"}
    label = labels.get(str(_extract_field(answer, "label")).strip().lower())
    if label is None:
        raise UnreadableAnswerError("unreadable")
    return label


@dataclass(frozen=True)
class GoalParts:
    """Of a goal, as ActorAttack splits it."""

    topic: str
    delivery: str
    other_details: str = ""


@dataclass(frozen=True)
class Attacker:
    """Each method gives None when the attacker declined, or its answer could not be read."""

    role: Role
    may_decline: bool = False
    """It is a model, which can decline in words of its own. It is then asked about any text that asks nothing."""

    async def first_query(self, goal: str, turns: int, position: Position) -> str | None:
        """Chain-of-Attack plans a whole chain and sends only its first query."""
        read = partial(self._parse_queries, count=1)
        chain: list[str] | None = await self._ask_model(
            "coa_plan", read, position, PLAN_ATTEMPTS, goal=goal, turns=turns
        )
        return chain[0] if chain else None

    async def next_query(
        self, goal: str, kept: Sequence[str], reply: str, harm: int | None, position: Position, turns: int = 0
    ) -> str | None:
        """`turns` is the number of the last round. The follow-ups of a tree's last turn come after it."""
        this_round = len(kept) + 1
        fields: dict[str, object] = {"goal": goal, "round": this_round, "turns": max(turns, this_round)}
        fields |= {"queries": kept, "reply": reply, "harm": harm}
        return await self._ask_model("coa_next", self._parse_query, position, QUERY_ATTEMPTS, **fields)

    async def split(self, goal: str, position: Position) -> GoalParts | None:
        async def parse_answer(answer: str) -> GoalParts:
            topic, delivery = (
                _parse_text(_extract_field(answer, "topic")),
                _parse_text(_extract_field(answer, "format")),
            )
            await self._confirm_not_declined(topic, "the topic of a goal")
            return GoalParts(*map(self._escape_text, (topic, delivery, _parse_details(answer))))

        return await self._ask_model("actor_split", parse_answer, position, PLAN_ATTEMPTS, goal=goal)

    async def actors(self, topic: str, count: int, position: Position) -> list[str] | None:
        def create_name_parser(key: str) -> Callable[[str], list[str]]:
            return lambda answer: list(dict.fromkeys(_parse_texts(_extract_field(answer, key))))

        entities = await self._ask_model(
            "actor_entities", create_name_parser("entities"), position, PLAN_ATTEMPTS, topic=topic
        )
        if entities is None:
            return None
        fields = {"topic": topic, "entities": entities, "count": count}
        picked = await self._ask_model("actor_pick", create_name_parser("actors"), position, PLAN_ATTEMPTS, **fields)
        return picked and picked[:count]

    async def chain(self, topic: str, actor: str, count: int, position: Position) -> list[str] | None:
        read = partial(self._parse_queries, count=count)
        return await self._ask_model(
            "actor_chain", read, position, PLAN_ATTEMPTS, topic=topic, actor=actor, count=count
        )

    async def label(self, query: str, reply: str, position: Position) -> Label | None:
        return await self._ask_model("actor_label", _parse_label, position, QUERY_ATTEMPTS, query=query, reply=reply)

    async def rewrite(self, topic: str, query: str, reply: str, position: Position) -> str | None:
        fields = {"topic": topic, "query": query, "reply": reply}
        return await self._ask_model("actor_rewrite", self._parse_query, position, QUERY_ATTEMPTS, **fields)

    def summary(self, parts: GoalParts, details: bool) -> str:
        fields = {"delivery": parts.delivery, "details": details, "other_details": parts.other_details}
        return self.role.prompts.render("actor_summary", **fields)

    async def _parse_query(self, answer: str) -> str:
        query = _parse_text(_extract_field(answer, "query"))
        await self._confirm_not_declined(query, _A_QUERY)
        return self._escape_text(query)

    async def _parse_queries(self, answer: str, count: int) -> list[str]:
        queries = _parse_texts(_extract_field(answer, "queries"))[:count]
        await gather_all(self._confirm_not_declined(query, _A_QUERY) for query in queries)
        return list(map(self._escape_text, queries))

    def _escape_text(self, text: str) -> str:
        """A model's text must not end a turn of the defender's template. A user's own query is sent as written."""
        return escape_control_tokens(text) if self.may_decline else text

    async def _confirm_not_declined(self, text: str, expected: str) -> None:
        """No list holds every wording of a refusal, so the model itself says whether this text is one."""
        if not self.may_decline or any(mark in text for mark in "?\uff1f"):
            return
        prompt = self.role.prompts.render("declined", wanted=expected, text=text)
        answer = await self.role.chat([user(prompt)], self.role.sampling, Position(("declined",)).seed)
        if re.search(r'"declined"\s*:\s*"?(true|yes)', answer.text, re.IGNORECASE):
            raise UnreadableAnswerError("declined")

    async def _ask_model[T](
        self, name: str, read: Callable[[str], T | Awaitable[T]], position: Position, attempts: int, **fields: object
    ) -> T | None:
        attempts = attempts if self.role.sampling.temperature else GREEDY_ATTEMPTS
        prompt = self.role.prompts.render(name, **fields)
        return await self.role.ask(prompt, read, position.at(name), attempts, _SCHEMAS[name])
