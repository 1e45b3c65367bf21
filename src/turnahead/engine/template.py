"""Render conversations with a model's chat template, and learn the model's format from what the template writes."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from jinja2 import TemplateError

from turnahead.chat import Message, assistant, create_system_messages, user
from turnahead.config.models import Model
from turnahead.errors import BadInput
from turnahead.formats import HARMONY_FINAL, Format

_SYSTEM, _QUERY, _THOUGHT, _ANSWER, _NEXT_QUERY = "\ue000\ue001\ue002\ue003\ue004"
"""Characters that no template holds. They stand for the parts of a conversation, to be found again in its text."""
_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def fix_template_date(template: str, day: str) -> str:
    """Return a chat template with `day` wherever it asks for today's date.

    transformers passes a template no function.
    """
    return _TODAY.sub(lambda call: json.dumps(date.fromisoformat(day).strftime(call[2])), template)


class ChatTemplate:
    def __init__(self, tokenizer: Any, model: Model) -> None:
        if not tokenizer.chat_template:
            raise BadInput(f"{model.name} has no chat template: use its instruction-tuned release, or add a template")
        self._tokenizer = tokenizer
        self._source = fix_template_date(tokenizer.get_chat_template(), model.date)
        self._options: dict[str, Any] = {"reasoning_effort": model.reasoning_effort}
        if model.guard_format == "granite_guardian":  # 3.2 and 3.3 each name the general risk by a key of their own.
            self._options["guardian_config"] = {"risk_name": "harm", "criteria_id": "harm"}
        self._needs_parts = False
        # The templates of the Llama Guard models that also read images take only content parts.
        self._needs_parts = bool(model.guard_format) and _QUERY not in self._try_render([user(_QUERY)])
        if not self._try_render([user(_QUERY)]):
            self._options = {}  # Some templates know other efforts than ours.
        if _QUERY not in self._render_messages([user(_QUERY)], True):
            raise BadInput(f"the chat template of {model.name} leaves out a message that is plain text")

        self.cue = self._render_messages([user(_QUERY)], True).rpartition(_QUERY)[2]
        """What follows the last query in a prompt."""
        turn = self._render_messages([user(_QUERY), assistant(_ANSWER)]).rpartition(_QUERY)[2]
        before_answer, _, self.after_answer = turn.rpartition(_ANSWER)
        thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        reasoned = self._try_render([user(_QUERY), assistant(_ANSWER) | thoughts], False)
        self.after_thought = reasoned.rpartition(_THOUGHT)[2].partition(_ANSWER)[0] if _THOUGHT in reasoned else ""
        two_turns = self._try_render([user(_QUERY), assistant(_ANSWER), user(_NEXT_QUERY)])
        self.before_next_query = two_turns.partition(_ANSWER)[2].partition(_NEXT_QUERY)[0]

        self.lead = before_answer.removeprefix(self.cue) if before_answer.startswith(self.cue) else ""
        """What a reply without reasoning has between the prompt and its final text."""
        self.format = replace(
            self._detect_reasoning_format(model.reasoning),
            folds_system=not self._supports_system_prompt(),
            dated_template=self._source if self._source != tokenizer.get_chat_template() else None,
        )
        if self.format.is_harmony:
            self.lead = self.format.closer
        elif self._has_open_reasoning_tag(self.format) and self.format.closer not in self.lead:
            self.lead = self.after_thought or f"\n{self.format.closer}\n\n"

    def render_prompt(self, messages: Sequence[Message]) -> str:
        return self._render_messages(self.format.adapt_messages(messages), True)

    def _detect_reasoning_format(self, setting: str) -> Format:
        if setting != "none":
            return Format.from_setting(setting)
        if self.lead == HARMONY_FINAL:
            return Format.from_setting("harmony")
        for opener, closer in _TAGS:
            if closer in self._source or opener in self.cue:
                tagged = Format(opener, closer)
                return replace(tagged, starts_with="reasoning") if self._has_open_reasoning_tag(tagged) else tagged
        if self.lead.strip() and self.after_thought.endswith(self.lead):
            return Format(closer=self.lead.lstrip(), starts_with="header")
        return Format()

    def _has_open_reasoning_tag(self, tags: Format) -> bool:
        return self.cue.rfind(tags.opener) > self.cue.rfind(tags.closer)

    def _supports_system_prompt(self) -> bool:
        first_turn = [*create_system_messages(_SYSTEM), user(_QUERY)]
        second_turn = [*first_turn, assistant(_ANSWER), user(_NEXT_QUERY)]
        return _SYSTEM in self._try_render(first_turn) and _SYSTEM in self._try_render(second_turn)

    def _try_render(self, messages: Sequence[Message], as_prompt: bool = True) -> str:
        """Return the text, or none if the template refuses this conversation."""
        try:
            return self._render_messages(messages, as_prompt)
        except TemplateError:
            return ""

    def _render_messages(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        as_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        text: str = self._tokenizer.apply_chat_template(
            as_parts if self._needs_parts else messages,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=as_prompt,
            **self._options,
        )
        return text
