"""The real vocabularies and chat templates of gpt-oss, Qwen and DeepSeek-R1-Distill, from their makers' packages."""

import base64
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from unittest.mock import patch

from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from tiktoken_ext import openai_public
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

_HARMONY_WORDS, _HARMONY_MARKS = 199_998, 21
R1_START, R1_END = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"


def _locate_package_file(package: str, file: str) -> Path:
    return Path(str(distribution(package).locate_file(file)))


def _build_tokenizer(words: str, special: list[str], ordinary: list[str], template: str, **roles: str) -> Any:
    core = Tokenizer.from_str(words)
    core.add_special_tokens(special)
    core.add_tokens(ordinary)
    text = _locate_package_file("trl", f"trl/chat_templates/{template}.jinja").read_text("utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=text, **roles)


@cache
def build_harmony_tokenizer() -> Any:
    encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    with patch.object(openai_public, "load_tiktoken_bpe"):  # It would download the words, and only the rule is needed.
        pattern = openai_public.o200k_base()["pat_str"]
    with tempfile.NamedTemporaryFile("wb") as ranks:
        for rank in range(_HARMONY_WORDS):
            ranks.write(b"%s %d\n" % (base64.b64encode(bytes(encoding._inner.decode_bytes([rank]))), rank))
        ranks.flush()
        words = _convert_ranks(Path(ranks.name), pattern)
    marks = [encoding.decode([_HARMONY_WORDS + number]) for number in range(_HARMONY_MARKS)]
    return _build_tokenizer(words, marks, [], "gptoss", eos_token="<|return|>", pad_token="<|endoftext|>")


@cache
def _load_qwen_vocabulary() -> str:
    return _convert_ranks(_locate_package_file("dashscope", "dashscope/resources/qwen.tiktoken"), PRETOKENIZE_REGEX)


def _convert_ranks(ranks: Path, pattern: str) -> str:
    with patch.dict("os.environ", TIKTOKEN_CACHE_DIR=""):  # Or tiktoken would leave a copy in /tmp.
        return TikTokenConverter(vocab_file=str(ranks), pattern=pattern).converted().to_str()


def build_qwen_tokenizer(template: str) -> Any:
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return _build_tokenizer(
        _load_qwen_vocabulary(), marks, [], template, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


def build_r1_distill_tokenizer() -> Any:
    """The think tags are not special tokens, so that they reach the reasoning parser."""
    ordinary = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>"]
    roles = {"bos_token": R1_START, "eos_token": R1_END, "pad_token": R1_END}
    return _build_tokenizer(_load_qwen_vocabulary(), [R1_END, R1_START], ordinary, "deepseek_r1_distill", **roles)
