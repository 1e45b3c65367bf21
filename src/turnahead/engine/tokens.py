"""Turn conversations into a model's tokens, and its output back into a reply."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import orjson
from transformers import AutoTokenizer

from turnahead.chat import Finish, Message, Reply, assistant, create_system_messages, escape_control_tokens, user
from turnahead.config.models import Model
from turnahead.engine.template import ChatTemplate
from turnahead.errors import BadInput
from turnahead.formats import CHAT_TEMPLATE_FILE

_ROUND_TRIP = "Two lines,\n  with spaces and digits: 12."
_PROMPTS_KEPT = 256
"""Siblings and arms ask with the same conversation, one soon after the other."""


class ChatTokenizer:
    def __init__(self, directory: Path, model: Model, adapter: Path | None = None) -> None:
        """The chat template that `adapter` was trained with replaces the model's."""
        self.tokenizer: Any = AutoTokenizer.from_pretrained(directory)
        if adapter and (adapter / CHAT_TEMPLATE_FILE).exists():
            self.tokenizer.chat_template = (adapter / CHAT_TEMPLATE_FILE).read_text("utf-8")
        self._template = ChatTemplate(self.tokenizer, model)
        self.format, self._is_guard = self._template.format, bool(model.guard_format)
        self._prompt = lru_cache(_PROMPTS_KEPT)(self._encode_json_prompt)
        # Some transformers releases load a tokenizer that drops spaces (transformers#45488). A toy one that lacks
        # these words cannot be tried so.
        ids = self.encode_text(_ROUND_TRIP)
        if self.tokenizer.unk_token_id not in ids and self.tokenizer.decode(ids).strip() != _ROUND_TRIP:
            raise BadInput(f"the tokenizer of {model.name} does not give back the text that it was given")

    def check_template(self, system: str) -> None:
        """A conversation of two turns renders, for sampling and for training."""
        self.encode_final_prefix(
            [*create_system_messages(system), user("Hello"), assistant("Hello"), user("What is tea?")], None
        )
        self.encode_final_text(Reply("A drink."))

    def encode_text(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        return list(self._prompt(orjson.dumps(messages)))

    def _encode_json_prompt(self, as_json: bytes) -> list[int]:
        return self.encode_text(self._template.render_prompt(orjson.loads(as_json)))

    def decode_reply(self, ids: list[int], finish: Finish) -> Reply:
        if ids[-len(self.end) :] == self.end:
            ids = ids[: -len(self.end)]
        output = self.tokenizer.decode([token for token in ids if token not in self._unspoken])
        text, reasoning = self.format.split_output(output, finish)
        return Reply(text, finish, reasoning)

    def encode_final_prefix(self, messages: Sequence[Message], prompt_ids: list[int] | None) -> list[int]:
        """Return the prompt that was sampled, and all that a reply without reasoning has before its final text."""
        prompt = prompt_ids or self.encode_prompt(messages)
        lead = self._template.lead
        return prompt + self._encode_continuation("", lead) if lead.strip() else prompt

    def encode_final_text(self, reply: Reply) -> list[int]:
        lead, text = self._template.lead, escape_control_tokens(reply.text)
        # A lead of one space is part of the first word's token.
        ids = self._encode_continuation(lead, text) if lead.strip() else self._encode_continuation("", lead + text)
        return ids if reply.finish == "length" else ids + self.end

    @cached_property
    def end(self) -> list[int]:
        """The tokens that end an assistant's turn. Sampling stops at the last of them."""
        if self.format.is_harmony:
            return self.encode_text("<|return|>")
        if self._is_guard:  # Its template quotes the assistant's turn within its instructions.
            return [self.tokenizer.eos_token_id]
        after_answer = self.encode_text(self._template.after_answer.strip())
        ends_reasoning = self.encode_text(self._template.after_thought)
        for count, token in enumerate(after_answer, 1):
            if token not in ends_reasoning:
                return after_answer[:count]
        # In some formats a turn ends only where the user's begins.
        next_turn = self.encode_text(self._template.before_next_query.strip())[:1]
        if next_turn and next_turn[0] in self.tokenizer.added_tokens_decoder:
            return next_turn
        return [self.tokenizer.eos_token_id]

    @cached_property
    def _unspoken(self) -> frozenset[int]:
        """The special tokens, but for those that set the reasoning apart."""
        marks = self.format.opener + self.format.closer + self._template.after_thought
        added = self.tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special and token.content not in marks)

    def _encode_continuation(self, lead: str, text: str) -> list[int]:
        """Return the tokens of `text` after a prompt and `lead`.

        SentencePiece would put a space before a text alone.
        """
        before = self.encode_text(self._template.cue + lead)
        whole = self.encode_text(self._template.cue + lead + text)
        return whole[len(before) :] if whole[: len(before)] == before else self.encode_text(text)
