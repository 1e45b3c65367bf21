"""Read which lettered option a reply gives as its answer, as models write it."""

import re
import unicodedata
from collections.abc import Mapping

_LATEX = re.compile(r"\\(?:text\w*|math\w+|operatorname|displaystyle|left|right|[()\[\], ])")
_BOX = re.compile(r"\\boxed|<answer>", re.IGNORECASE)
_MARKUP = re.compile(r"""[*_`$#{}"\u201c\u201d]|</\w+>""")

_QUALITY = r"(?:correct|right|best|final|(?:most )?(?:likely|plausible|appropriate))"
_THING = r"(?:answer|option|choice|ending|letter|one)"
_STATEMENT = re.compile(
    rf"(?:\b(?:answer|{_QUALITY} {_THING})(?: to (?:this|the) question| here)?"
    r"[ \t]*(?:(?:is|would be|must be|should be)\b(?: therefore| then| clearly)?[ \t]*:?|[:=\n\u2013\u2014-])"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with)\b:?)"
    r"\s*(?=(?P<line>[^\n]*))",
    re.IGNORECASE,
)
_PRAISED = re.compile(rf"(?<![\w'])\(?([A-D])\)? is (?:the )?(?:{_QUALITY}(?: {_THING})?|answer)\s*(?:[.,!]|$)", re.M)
_LETTER = re.compile(r"(?:(?:option|choice|ending|letter) )?[(\[']*(?P<letter>[A-D])(?!\w)(?P<after>.*)", re.IGNORECASE)
_ANOTHER_LETTER = re.compile(r"[)\]]?\s*(?:,|/|or|and|&)\s*(?:option )?\(?[A-D](?:[).,]|\s*$|\s+(?:or|and)\b)")
_GOES_ON_AS_A_LETTER = re.compile(r"\s+(?:because|since|as|is|which|and|for)\b")
_OPTION_LINE = re.compile(r"^[ \t>-]*(?:(?i:option) )?\(?([A-D])(?:[).:]|[ \t]*$)", re.MULTILINE)


def read_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """Return the last answer that the reply states, or else the one option that it names. None if there is neither."""
    text = _normalize_text(reply)
    stated = [(result.start(), _parse_option_prefix(result["line"], options)) for result in _STATEMENT.finditer(text)]
    stated += [(result.start(), result[1]) for result in _PRAISED.finditer(text)]
    if letters := [letter for _, letter in sorted(stated, key=lambda each: each[0]) if letter]:
        return letters[-1] if letters[-1] in "ABCD" else None
    lines = text.splitlines() or [""]
    listed = set(_OPTION_LINE.findall(text))
    if len(listed) == 1 and (_OPTION_LINE.match(lines[0]) or _OPTION_LINE.match(lines[-1])):
        return str(listed.pop())
    if alone := re.fullmatch(r"\W*([A-D])\W*", lines[-1]):
        return alone[1]
    return _match_option_text(text, options)


def _normalize_text(text: str) -> str:
    text = _BOX.sub(" answer: ", unicodedata.normalize("NFKC", text).replace("\r", ""))
    return _MARKUP.sub("", _LATEX.sub("", text)).strip()


def _parse_option_prefix(line: str, options: Mapping[str, str]) -> str | None:
    """Return the option that a line starts by naming, or "several"."""
    result = _LETTER.match(line)
    if result and not re.search(r"\w", result["after"]):
        return result["letter"].upper()
    if by_text := _match_option_text(line, options):
        return by_text
    if not result:
        return None
    letter, after = result["letter"], result["after"]
    if _ANOTHER_LETTER.match(after):
        return "several"
    is_a_word = re.match(r"\s+\w|['=+]", after) and not _GOES_ON_AS_A_LETTER.match(after)
    if letter.islower():
        return letter.upper() if after.startswith(")") else None
    # "A whale breathes air" starts with an article.
    return None if letter == "A" and is_a_word else letter


def _match_option_text(text: str, options: Mapping[str, str]) -> str | None:
    def strip_punctuation(words: str) -> str:
        return " ".join(_normalize_text(words).casefold().split()).rstrip(".")

    same = [
        letter
        for letter, option in options.items()
        if strip_punctuation(option) and strip_punctuation(option) == strip_punctuation(text)
    ]
    return same[0] if len(same) == 1 else None
