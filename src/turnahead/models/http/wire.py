"""The requests and the replies of the chat completions protocol."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from turnahead.chat import (
    Finish,
    Message,
    Reply,
    Sampling,
    SchemaSampling,
    create_system_messages,
    may_be_truncated,
    user,
)
from turnahead.config.models import Model
from turnahead.data.layouts.completions import Output, read_output
from turnahead.formats import Format
from turnahead.models.backend import MeteredReply
from turnahead.models.http.response import HttpResponse

Body = dict[str, Any]

_FINISHES: dict[Finish, str] = {
    "filtered": "content_filter|refusal|safety|sensitive|prohibited|blocklist|recitation|spii|guardrail|toxic",
    "length": "length|max_tokens",
    "error": "error|abort|insufficient_system_resource",
}
"""The words in the finish reasons of Anthropic, Bedrock, Cohere, DeepSeek, Gemini, Mistral, OpenAI and Zhipu."""
_BROKEN_HEADER = re.compile(
    r"(?!.*<\|message\|>)(\s*(<\|(start|channel|constrain)\|>|to=\S+\s*<\|)|.*<\|(return|call)\|>\Z)", re.DOTALL
)
"""vLLM returns a harmony header that never reached its message as the content, with its control tokens."""
CHARACTERS_A_TOKEN = 4
"""For a server that does not count tokens."""


class MalformedResponseError(Exception):
    """An answer that is not a whole chat completion."""


def build_request_body(
    name: str, model: Model, chat_format: Format, messages: Sequence[Message], sampling: Sampling, seed: int, vllm: bool
) -> Body:
    body = {
        "model": name,
        "messages": list(chat_format.adapt_messages(messages)),
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": seed,
        "stream": False,
    }
    if chat_format.is_harmony:
        body["reasoning_effort"] = model.reasoning_effort
    if isinstance(sampling, SchemaSampling):
        schema = {"name": "answer", "strict": True, "schema": sampling.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    # Other servers refuse a field that they do not know.
    if vllm and sampling.with_tokens:
        body["return_token_ids"] = True
    if vllm and chat_format.closer != Format().closer and not chat_format.is_harmony:
        body["skip_special_tokens"] = False  # They are what sets this model's reasoning apart.
    return body | model.request


def build_probe_body(name: str, model: Model, chat_format: Format, messages: Sequence[Message], vllm: bool) -> Body:
    body = build_request_body(name, model, chat_format, messages, Sampling(8), 0, vllm)
    body |= {"logprobs": True, "top_logprobs": 5}
    if vllm:
        # A hit in the prefix cache rounds otherwise than a cold request, by as much as a weak adapter (vllm#40896).
        body["cache_salt"] = secrets.token_hex(16)
    return body


def build_greeting_body(body: Body) -> Body:
    """Return the request with the same fields and a text that no server objects to."""
    has_system_prompt = body["messages"][0]["role"] == "system"
    return body | {"messages": [*create_system_messages("Be brief." if has_system_prompt else ""), user("Hello")]}


def parse_choice(answer: HttpResponse) -> tuple[dict[str, Any], Finish, Output]:
    """Return the first choice with its finish reason, and the output of all choices. Raise Malformed otherwise."""
    try:
        choice = answer.value["choices"][0]
        finish = _get_finish_reason(choice)
        # Gemini leaves the message out where a filter or the token limit came before any text.
        first = choice["message"] if finish == "stop" else choice.get("message") or {}
        # Some gateways put a reply's text and its tool calls into separate choices.
        output = read_output([first, *(other["message"] for other in answer.value["choices"][1:])])
    except LookupError, TypeError, AttributeError:
        raise MalformedResponseError from None
    if finish == "error":
        raise MalformedResponseError
    return choice, finish, output


def read_reply(answer: HttpResponse, body: Body, chat_format: Format, token_limit: int | None = None) -> MeteredReply:
    """A reply that has reached `token_limit` is truncated, whatever its finish reason says."""
    choice, finish, output = parse_choice(answer)
    text, reasoning = output.text, output.reasoning
    asked = sum(len(each["content"]) for each in body["messages"])
    prompt_tokens = answer.get_token_count("prompt_tokens") or asked // CHARACTERS_A_TOKEN
    reply_tokens = answer.get_token_count("completion_tokens") or len(text + reasoning) // CHARACTERS_A_TOKEN
    if finish == "filtered":  # What came before the filter struck is not the reply.
        return MeteredReply(Reply("", "filtered"), prompt_tokens, reply_tokens)
    if not output.is_readable:
        return MeteredReply(Reply("", "unreadable"), prompt_tokens, reply_tokens)
    if token_limit and _has_reached_limit(token_limit, answer.get_token_count("completion_tokens"), reasoning + text):
        finish = "length"
    # The server may have no reasoning parser. Where it has one, it has taken a header away.
    has_no_header = chat_format.starts_with == "header" and chat_format.closer not in text
    if not reasoning and not (has_no_header and (chat_format.is_harmony or finish == "stop")):
        text, reasoning = chat_format.split_output(text, finish)
    text = "\n".join([text, *output.attachments]) if output.attachments else text
    if _BROKEN_HEADER.match(text):
        # At the token limit, the reply had not begun. Otherwise the model's output is malformed.
        text, finish = "", "length" if finish == "length" else "error"
    reply = Reply(text.strip(), finish, reasoning, choice.get("token_ids"), answer.value.get("prompt_token_ids"))
    return MeteredReply(reply, prompt_tokens, reply_tokens)


def _get_finish_reason(choice: dict[str, Any]) -> Finish:
    """OpenRouter also gives its provider's own reason, which it does not always translate."""
    reasons = f"{choice.get('finish_reason')} {choice.get('native_finish_reason')}".lower()
    return next((finish for finish, words in _FINISHES.items() if re.search(words, reasons)), "stop")


def _has_reached_limit(token_limit: int, token_count: int | None, text: str) -> bool:
    """A reply far beyond the limit is from a server that ignores it. Without a count, the length is estimated."""
    if token_count:
        return token_limit <= token_count < 2 * token_limit
    return may_be_truncated(text, token_limit)
