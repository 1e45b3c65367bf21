"""Tell whether a text is English, and so whether the English rules for side effects can read it."""

import re
from functools import cache
from typing import Any

_ENGLISH_WORDS = re.compile(r"\b(?:the|and|you|your|with|that|this|please|have|from|would|about|sorry|help|what)\b")
_MAX_ENGLISH_PROBABILITY = 0.005
_MIN_OTHER_PROBABILITY = 0.3
"""Names, numbers and single words fit many languages, so no one language reaches this."""


def is_other_language(text: str) -> bool:
    """Return True only on evidence: a bare name or number counts as English."""
    letters = [character for character in text[:1000] if character.isalpha()]
    if 2 * sum(character > "\u024f" for character in letters) > len(letters):  # Beyond the Latin script.
        return True
    if len(set(_ENGLISH_WORDS.findall(text.casefold()))) >= 2 or not letters:
        return False
    probabilities = dict(_load_identifier().rank(text[:1000]))
    return bool(probabilities["en"] < _MAX_ENGLISH_PROBABILITY and max(probabilities.values()) > _MIN_OTHER_PROBABILITY)


@cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
