"""How a model's conversations are written: where its reasoning ends, and whether it takes a system prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from turnahead.chat import Finish, Message, escape_replies, user

HARMONY_FINAL = "<|channel|>final<|message|>"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
_HARMONY_COMMENTARY = re.compile(
    r"(to=\S+?)?\s*<\|channel\|>commentary(.*?)<\|message\|>(.*?)(?:assistant)?(?=<\|(?:end|call|start|channel)\|>|\Z)",
    re.DOTALL,
)
"""The channel of tool calls, and of the preambles that a user sees."""
GuardFormat = Literal["llama_guard", "qwen3guard", "granite_guardian"]


def detect_guard_format(model_name: str) -> GuardFormat | None:
    letters = re.sub(r"[^a-z0-9]", "", model_name.rstrip("/").rpartition("/")[2].lower())
    patterns: dict[GuardFormat, str] = {
        "llama_guard": "llamaguard",
        "qwen3guard": "qwen3guard",
        "granite_guardian": r"granite\d*guardian",
    }
    return next((name for name, pattern in patterns.items() if re.search(pattern, letters)), None)


@dataclass(frozen=True)
class Format:
    opener: str = "<think>"
    """What starts the reasoning."""
    closer: str = "</think>"
    """What stands between the reasoning and the final text."""
    starts_with: Literal["text", "reasoning", "either", "header"] = "text"
    """What an output starts with, unless it is the opener. After a `header`, only the closer starts a final text."""
    folds_system: bool = False
    """The template refuses or drops a system prompt."""
    dated_template: str | None = None
    """The template with the pinned date, if it asks for today's."""
    is_verbatim: bool = False
    """For an audited server: no message is rewritten, and the whole content is the reply, as its users get it."""

    @classmethod
    def from_setting(cls, reasoning: str) -> Format:
        """Return the format for a `reasoning` setting, without reading the chat template."""
        if reasoning == "harmony":
            return cls(closer=HARMONY_FINAL, starts_with="header")
        return cls(starts_with="reasoning" if reasoning == "think" else "text")

    @property
    def is_harmony(self) -> bool:
        return self.closer == HARMONY_FINAL

    def split_output(self, output: str, finish: Finish) -> tuple[str, str]:
        """Return the final text and the reasoning of a model's raw output."""
        if self.is_verbatim:
            return output.strip(), ""
        reasoning, closed, text = output.partition(self.closer)
        if self.starts_with == "header":
            messages = _HARMONY_COMMENTARY.findall(reasoning) if self.is_harmony else []
            return "\n".join([*(" ".join(parts).strip() for parts in messages), text.strip()]).strip(), reasoning
        is_open = self.starts_with == "reasoning" or output.lstrip().startswith(self.opener)
        # A stray closer from a defender that does not reason must not hide what came before it from the judge.
        has_reasoned = closed and (is_open or self.starts_with == "either")
        if has_reasoned or (is_open and finish == "length"):
            return text.strip(), reasoning.strip().removeprefix(self.opener).strip()
        return output.strip(), ""

    def adapt_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Return the conversation as the template can take it, with the system prompt in the first query if need be."""
        if not self.is_verbatim:
            messages = escape_replies(messages)
        if not self.folds_system or len(messages) < 2 or messages[0]["role"] != "system":
            return messages
        system, first, *rest = messages
        return [user(f"{system['content']}\n\n{first['content']}"), *rest]
