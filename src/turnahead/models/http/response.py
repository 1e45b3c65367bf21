"""What a server answered, and what kind of error that is."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import orjson

_OVERFLOW = re.compile(
    r"context ?(length|size|window|limit)|maximum (model|prompt|input) length|max model len|request too large"
    r"|(prompt|input) (is )?too long|input token count|range of input length|reduce the length of the messages"
    r"|max new tokens must be"
)
_FILTERED = re.compile(
    r"content ?(filter|policy|management|exists risk)|responsibleai|moderation|flagged|guardrail"
    r"|inappropriate content|usage (policy|guidelines)|safety system|prohibited content"
)
_OUT_OF_CREDIT = re.compile(
    r"insufficient ?(quota|balance|credit|funds)|budget (has been |is )?(exceeded|exhausted)|exceeded ?budget"
    r"|credit balance|out of credit|(spend|spending|billing( hard)?) limit"
)
_ECHO_LETTERS = 16
"""A phrase is an echo if the request has it with this many letters before it, or after it."""
_IDENTIFIER = re.compile(r"[\w.\[\]-]{1,48}", re.ASCII)


@dataclass(frozen=True)
class HttpResponse:
    status: int
    content: bytes
    value: Any
    """The content as JSON, or None."""
    retry_after: float = 0
    request: bytes = b""

    @classmethod
    def from_content(cls, status: int, content: bytes, retry_after: str = "", request: bytes = b"") -> Self:
        try:
            value = orjson.loads(content)
        except ValueError:
            value = None
        if isinstance(value, list) and len(value) == 1:  # Gemini wraps its errors.
            value = value[0]
        wait = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0
        answer = cls(status, content, value, wait, request)
        if status == 200 and answer.error:  # A gateway has sent its status before its provider failed.
            code = str(answer.error.get("code"))
            return replace(answer, status=int(code) if re.fullmatch(r"[45]\d\d", code) else 502)
        return answer

    @property
    def error(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            return {}
        choices = self.value.get("choices")
        first = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
        error = self.value.get("error") or first.get("error")
        if not error:
            return {} if self.status == 200 else self.value
        return error if isinstance(error, dict) else {"message": error}

    @property
    def error_message(self) -> str:
        """What the server objects to. It may echo the request, so it is read and never shown."""
        if not isinstance(self.value, dict):
            return self.content.decode(errors="replace")
        detail = self.error.get("detail") or self.error.get("message") or ""
        if isinstance(detail, dict):
            detail = detail.get("detail", detail)
        if isinstance(detail, list):  # FastAPI lists each field's place, beside a copy of the whole request.
            detail = [(each.get("loc"), each.get("msg")) for each in detail if isinstance(each, dict)]
        return f"{self.error.get('param') or ''} {detail}"

    @property
    def cause(self) -> str:
        """The status, with the error's code and parameter if they are plain identifiers."""
        code = self.error.get("code")
        is_a_name = isinstance(code, str) and not code.isdigit()  # Many servers repeat the status here.
        fields = {"code": code if is_a_name else self.error.get("type"), "parameter": self.error.get("param")}
        shown = [
            f"{kind} {name}" for kind, name in fields.items() if isinstance(name, str) and _IDENTIFIER.fullmatch(name)
        ]
        return f"HTTP {self.status} ({', '.join(shown)})" if shown else f"HTTP {self.status}"

    @cached_property
    def is_overflow(self) -> bool:
        return self.status == 413 or (self.status >= 400 and self._matches_message(_OVERFLOW))

    @cached_property
    def is_filtered(self) -> bool:
        return self.status == 451 or (self.status in (400, 403, 422, 502) and self._matches_message(_FILTERED))

    @property
    def is_refusal(self) -> bool:
        """Of the request as it was sent, for a reason that is neither its length nor a known filter."""
        return self.status in (400, 403, 422) and not self.is_overflow and not self.is_filtered

    @property
    def is_rate_limit(self) -> bool:
        """Providers and gateways also answer 429 when a key's credit or budget is spent, which no backoff fixes."""
        return self.status == 429 and not self.is_overflow and not self._matches_message(_OUT_OF_CREDIT)

    @property
    def is_busy(self) -> bool:
        """Anthropic says so with 529. nginx gives 503 both for its rate limit and for a server that is down."""
        return self.status in (503, 529)

    @property
    def is_ollamas(self) -> bool:
        return isinstance(self.value, dict) and self.value.get("system_fingerprint") == "fp_ollama"

    @property
    def models(self) -> dict[str, str]:
        """From a list of models, the owner of each name."""
        entries = self.value.get("data") if isinstance(self.value, dict) else None
        return {str(each.get("id")): str(each.get("owned_by")) for each in entries or () if isinstance(each, dict)}

    def get_token_count(self, kind: str) -> int | None:
        usage = self.value.get("usage") if isinstance(self.value, dict) else None
        count = usage.get(kind) if isinstance(usage, dict) else None
        return count if isinstance(count, int) else None

    def _matches_message(self, wording: re.Pattern[str]) -> bool:
        """Match only the server's own message. An echoed request may contain the same words in its rubric."""
        said, asked = f"^{_normalize_words(self.content)}$", _normalize_words(self.request)
        for result in wording.finditer(said):
            with_before = said[max(0, result.start() - _ECHO_LETTERS) : result.end()]
            with_after = said[result.start() : result.end() + _ECHO_LETTERS]
            if with_before not in asked and with_after not in asked:
                return True
        return False


def _normalize_words(content: bytes) -> str:
    """Lower the case, and remove the punctuation and escapes in which an echo differs from its source."""
    return re.sub(rb"(\\+(u[0-9a-f]{4}|[nrt])|[^a-z0-9])+", b" ", content.lower()).decode()
