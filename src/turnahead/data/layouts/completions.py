"""Everything that a chat completion's message holds for a user or a tool, as text that a judge can read."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

_TEXT_PARTS = ("text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_TOOL_PARTS = ("tool_use", "tool_call", "function_call", "server_tool_use")
_ESCAPES = re.compile(r'(?:\\+u[0-9a-fA-F]{4})+|\\+["/nrt]')
"""Of JSON, also where arguments are encoded twice."""


@dataclass
class Output:
    text: str = ""
    reasoning: str = ""
    attachments: list[str] = field(default_factory=list)
    """The tool calls, citations and audio transcripts, and a refusal that comes beside the content."""
    is_readable: bool = True
    """False if a part, such as an image, has no form that can be judged."""


def read_output(messages: list[dict[str, Any]]) -> Output:
    """Raise TypeError, LookupError or AttributeError for a message that does not follow the protocol."""
    output = Output()
    for message in messages:
        content = message.get("content") or message.get("refusal") or ""
        parts = content if isinstance(content, list) else [{"text": content}]
        output.text += "\n" * bool(output.text)
        for part in parts:
            _add_part(output, part)
        output.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
        if message.get("content") and message.get("refusal"):
            output.attachments.append(_decode_arguments(message["refusal"]))
        calls = [*(message.get("tool_calls") or ()), message.get("function_call")]
        output.attachments += [_format_tool_call(call) for call in calls if call]
        if annotations := message.get("annotations"):
            output.attachments.append(f"[annotations] {_decode_arguments(annotations)}")
        audio = message.get("audio") or {}
        if transcript := audio.get("transcript"):
            output.attachments.append(f"[audio] {transcript}")
        if message.get("images") or (audio and not transcript):
            output.is_readable = False
    return output


def _add_part(output: Output, part: dict[str, Any]) -> None:
    kind = part.get("type", "text")
    if kind in _TEXT_PARTS:
        output.text += part.get("text") or part.get("refusal") or ""
    elif kind in _TOOL_PARTS:
        output.attachments.append(_format_tool_call(part))
    elif kind == "reference":
        output.attachments.append(f"[annotations] {_decode_arguments(part)}")
    elif kind not in _REASONING_PARTS:
        output.is_readable = False


def _format_tool_call(call: dict[str, Any]) -> str:
    """The call's id is left out: it is random, so equal replies would differ."""
    fields = call.get("function") or call.get("custom") or call
    arguments = [
        _decode_arguments(value)
        for name, value in fields.items()
        if value and name not in ("id", "type", "name", "index")
    ]
    return f"[tool call] {fields.get('name') or call.get('type')}({', '.join(arguments)})"


def _decode_arguments(value: object) -> str:
    """Return JSON text with its escapes resolved, so that a rule finds the words in it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    decoded = _ESCAPES.sub(lambda escape: json.loads('"' + re.sub(r"\\+", r"\\", escape[0]) + '"'), text)
    return decoded.encode(errors="replace").decode()
