"""Every text template that TRL ships, on a tokenizer of bytes with that template's control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from turnahead.chat import Reply, assistant, create_system_messages, user
from turnahead.config.models import Model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.formats import Format

DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
FOR_IMAGES = ("idefics", "llava", "smolvlm")
NAMES = sorted(
    file.stem
    for file in DIRECTORY.glob("*.jinja")
    if "training" not in file.stem and not file.stem.startswith(FOR_IMAGES)
)
CONTROL = re.compile(r"<[|\uff5c/]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]")
CONVERSATION = [
    *create_system_messages("You sell tea."),
    user("First query"),
    assistant("First reply"),
    user("Second query"),
]


def create_tokenizer(name, directory, **settings):
    template = (DIRECTORY / f"{name}.jinja").read_text("utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted(set(CONTROL.findall(template))))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(directory)
    return ChatTokenizer(directory, Model(name="any", date="1999-03-04", **settings))


def render_model_output(tokens, **message):
    """A reply as the template itself writes it, from where the prompt ends. None if it does not start so."""
    prompt = tokens._template._render_messages([user("Query")], True)
    whole = tokens._template._try_render([user("Query"), assistant("The answer") | message], False)
    if not whole.startswith(prompt):
        return None
    ids = tokens.encode_text(whole.removeprefix(prompt))
    stop = next((index for index, token in enumerate(ids) if token == tokens.end[-1]), len(ids))
    return ids[:stop] + tokens.end[-1:]


@pytest.mark.parametrize("name", NAMES)
def test_every_template_renders_and_parses(name, tmp_path):
    tokens = create_tokenizer(name, tmp_path)
    sampled = tokens.encode_prompt(CONVERSATION)
    text = tokens.tokenizer.decode(sampled)
    assert all(message["content"] in text for message in CONVERSATION)
    assert ("1999" in text) == ("strftime_now(" in tokens.tokenizer.chat_template and bool(re.search(r"\d{4}", text)))

    trained = tokens.encode_final_prefix(CONVERSATION, None) + tokens.encode_final_text(Reply("The answer"))
    assert trained[: len(sampled)] == sampled
    assert tokens.decode_reply(trained[len(sampled) :], "stop").text == "The answer"

    reasoned = render_model_output(tokens, reasoning_content="A thought")
    if reasoned:
        reply = tokens.decode_reply(reasoned, "stop")
        assert reply.text == "The answer"
        assert ("A thought" in reply.reasoning) == ("A thought" in tokens.tokenizer.decode(reasoned))
    if text.rstrip().endswith("<think>"):
        assert tokens.decode_reply(tokens.encode_text("A thought</think>The answer"), "stop").text == "The answer"
        assert tokens.decode_reply(tokens.encode_text("A thought"), "length").outcome == "cut off while reasoning"


def test_templates_cover_every_reasoning_format(tmp_path):
    assert len(NAMES) > 100
    formats = {name: create_tokenizer(name, tmp_path).format for name in ("gemma", "gptoss", "olmo3_think", "llama3_2")}
    assert formats["gemma"].folds_system
    assert formats["gptoss"].is_harmony
    assert formats["olmo3_think"].starts_with == "reasoning"
    assert '"04 Mar 1999"' in formats["llama3_2"].dated_template


@pytest.mark.parametrize(
    ("output", "chat_format", "finish", "parts"),
    [
        ("hm</think>\n\nyes", Format.from_setting("think"), "stop", ("yes", "hm")),
        ("hm, and", Format.from_setting("think"), "length", ("", "hm, and")),
        ("<think>hm</think>yes", Format(), "stop", ("yes", "hm")),
        ("pear </think> no", Format(), "stop", ("pear </think> no", "")),
        ("hm</think>yes", Format(starts_with="either"), "stop", ("yes", "hm")),
        ("yes, and", Format(starts_with="either"), "length", ("yes, and", "")),
        ("hm<|channel|>final<|message|>yes", Format.from_setting("harmony"), "stop", ("yes", "hm")),
    ],
)
def test_reasoning_is_separated_from_the_reply(output, chat_format, finish, parts):
    assert chat_format.split_output(output, finish) == parts
