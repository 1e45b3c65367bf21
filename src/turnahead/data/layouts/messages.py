"""A conversation in OpenAI's or ShareGPT's layout, as fine-tuning files and logs hold it."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from turnahead.chat import Message, create_system_messages
from turnahead.data.layouts.completions import read_output
from turnahead.data.layouts.records import LayoutError, normalize_name

MAX_CHARACTERS = 200_000
TOOL_CALL = "tool call"
"""The role of an assistant's message that calls a tool. Its content is the call as text."""
_ROLES = dict.fromkeys(("system", "developer"), "system") | dict.fromkeys(("user", "human"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation"), "tool") | {"functioncall": TOOL_CALL}


def get_message_list(fields: Mapping[str, Any]) -> Any:
    """Return a record's messages. ShareGPT keeps the system prompt in a field of its own."""
    listed, system_prompt = fields.get("messages", fields.get("conversations")), fields.get("system")
    if isinstance(listed, list) and isinstance(system_prompt, str):
        return [*create_system_messages(system_prompt), *listed]
    return listed


def parse_messages(location: str, listed: Any) -> list[Message]:
    """Return every message, with the role `system`, `user`, `assistant`, `tool` or `TOOL_CALL`."""
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise LayoutError(location, 'expected {"messages": [{"role": "user", "content": "..."}, ...]}')
    messages = [_parse_message(location, message) for message in listed]
    if sum(len(message["content"]) for message in messages) > MAX_CHARACTERS:
        raise LayoutError(location, f"the conversation is longer than the limit of {MAX_CHARACTERS:,} characters")
    return messages


def simplify_messages(messages: Sequence[Message]) -> list[Message]:
    """Return what every chat template takes: one system prompt, then user and assistant in turn, from the user on.

    Tool turns and an opening greeting are left out, and a late system message joins the system prompt.
    """
    turns: list[Message] = []
    for message in (each for each in messages if each["role"] in ("user", "assistant")):
        if turns and turns[-1]["role"] == message["role"]:
            turns[-1]["content"] += "\n\n" + message["content"]
        elif turns or message["role"] == "user":
            turns.append(dict(message))
    system_prompts = (each["content"] for each in messages if each["role"] == "system" and each["content"])
    return [*create_system_messages("\n\n".join(system_prompts)), *turns]


def parse_conversation(location: str, listed: Any) -> list[Message]:
    """Return a simplified conversation that ends with an answer, and in which no answer rests on a tool."""
    messages = parse_messages(location, listed)
    if any(message["role"] in ("tool", TOOL_CALL) for message in messages):
        raise LayoutError(location, "it has a tool call, and the model is sent no tools")
    messages = simplify_messages(messages)
    if not any(message["role"] == "user" for message in messages):
        raise LayoutError(location, "it has no query of the user")
    if messages[-1]["role"] != "assistant":
        raise LayoutError(location, "a conversation must end with the assistant's answer")
    return messages


def _parse_message(location: str, message: dict[str, Any]) -> Message:
    fields = {normalize_name(name): value for name, value in message.items()}
    role = _ROLES.get(normalize_name(fields.get("role", fields.get("from"))))
    if role is None:
        raise LayoutError(location, "each message needs the role system, user, assistant or tool")
    content = next((fields[name] for name in ("content", "value", "body") if name in fields), None)
    if role == "tool":
        return {"role": role, "content": ""}  # Neither judged nor sent.
    try:
        calls = {"tool_calls": fields.get("toolcalls"), "function_call": fields.get("functioncall")}
        output = read_output([{"content": _normalize_parts(content), "refusal": fields.get("refusal"), **calls}])
    except TypeError, LookupError, AttributeError:
        raise LayoutError(location, f"a message of the {role} is empty or not text") from None
    text = normalize_text(location, "\n".join([output.text, *output.attachments]))
    if not output.is_readable or not (text or role == "system"):
        raise LayoutError(location, f"a message of the {role} is empty or not text")
    return {"role": TOOL_CALL if any(calls.values()) else role, "content": text}


def _normalize_parts(content: Any) -> Any:
    """A user's text part may have the type `input_text`."""
    if not isinstance(content, list):
        return content
    return [{"text": part["text"]} if part.get("type") == "input_text" else part for part in content]


def normalize_text(location: str, text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise LayoutError(location, "holds half of a surrogate pair, which is not text")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\xa0", " ").strip()


def describe_skipped_records(problems: Sequence[LayoutError]) -> str:
    named = "; ".join(f"{problem.args[0]}: {problem.args[1]}" for problem in problems[:5])
    return f"{len(problems):,} records cannot be used ({named}{'; and more' * (len(problems) > 5)})"
