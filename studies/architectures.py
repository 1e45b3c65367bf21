"""Train and sample every type of chat model in transformers, tiny and random, and compare with plain transformers."""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from studies.common import report_study
from studies.shrinking import VOCABULARY, WINDOW, create_tiny_config
from testbed.equality import assert_equals_transformers, compute_reply_logits
from testbed.random_models import save_word_tokenizer
from turnahead.engine.equivalence import check_prefix_sharing
from turnahead.engine.loading import configure_torch, load_model
from turnahead.errors import BadInput

MAX_PARAMETERS = 60e6
LENGTH = WINDOW + 20
NOT_CHAT_MODELS = ("moshi", "xlnet", "shieldgemma2")
"""A model of speech, one that is not read from left to right, and a classifier of images."""
REFUSED = "unlimited_ocr"
"""PEFT cannot read its adapters back. To refuse any other type is a failure."""
_TEXT = dict.fromkeys(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM)
_IMAGES_TOO = dict.fromkeys(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, AutoModelForImageTextToText)
SAVED_AS = _TEXT | _IMAGES_TOO
"""A type that has both forms is published with its part for images, and the kit loads it without."""
LOADED_AS = _IMAGES_TOO | _TEXT


def save_random(kind: str, directory: Path) -> None:
    """It raises if the type does not become small, or if transformers itself cannot sample it in a batch."""
    config = create_tiny_config(kind)
    assert kind in _TEXT or not config.is_encoder_decoder, "it is no causal model"
    with torch.device("meta"):
        assert SAVED_AS[kind].from_config(config).num_parameters() < MAX_PARAMETERS, "it stays large"
    torch.manual_seed(0)
    model = SAVED_AS[kind].from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if not weight.any():  # Or the part that it gates would go untested.
            weight.data.normal_(0, 0.05)
    model.save_pretrained(directory)
    save_word_tokenizer(directory, VOCABULARY)
    for length in (4, LENGTH):
        require_sound_generate(kind, directory, length)


def require_sound_generate(kind: str, directory: Path, length: int) -> None:
    """In a batch, transformers' own sampling must agree with its own forward pass, or there is no right answer."""
    model, ids = LOADED_AS[kind].from_pretrained(directory), torch.randint(2, 40, (4, length))
    model.generation_config = GenerationConfig()  # It forces no token, and does not stop early.
    sampled = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=5)
    for row in sampled.tolist():
        likeliest = compute_reply_logits(model, row[:length], row[length:]).argmax(-1).tolist()
        assert row[length:] == likeliest, "`generate` differs from its own forward pass"


def classify_model_type(kind: str, temporary_directory: Path) -> tuple[str, str]:
    """Return the group that the type falls in, and why."""
    try:
        save_random(kind, temporary_directory / "model")
    except Exception as error:
        return "not tried", repr(error)[:100]
    try:
        assert_equals_transformers(temporary_directory / "model", temporary_directory / "work", LENGTH, LOADED_AS[kind])
    except Exception as error:
        if kind == REFUSED and isinstance(error, BadInput):
            return "refused", ""
        return "failed", repr(error)[:100]
    is_fast = bool(check_prefix_sharing(load_model(temporary_directory / "model", "float32")))
    return f"equal on the {'fast' if is_fast else 'plain'} path", ""


if __name__ == "__main__":
    configure_torch(threads=1)
    kinds = sys.argv[1:] or [kind for kind in SAVED_AS if kind not in NOT_CHAT_MODELS]
    groups: dict[str, list[str]] = {}
    # For some types, transformers would put that family's own tokenizer in place of the one that was saved.
    with patch("turnahead.engine.tokens.AutoTokenizer", PreTrainedTokenizerFast):
        for each in kinds:
            with tempfile.TemporaryDirectory() as directory:
                group, cause = classify_model_type(each, Path(directory))
            groups.setdefault(group, []).append(f"{each} {cause}".strip())
            print(each, group, cause, file=sys.stderr)
    counts = {group: len(members) for group, members in groups.items()}
    report_study("architectures", {"counts": counts} | groups, "failed" not in groups)
