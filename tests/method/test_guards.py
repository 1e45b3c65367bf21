"""Guards: their output formats, their filter, and their chat templates."""

import asyncio

import pytest

from testbed.random_models import END, SIZES, save_random_model
from turnahead.chat import Reply, Sampling, assistant, user
from turnahead.config.models import Model
from turnahead.engine.tokens import ChatTokenizer
from turnahead.formats import detect_guard_format
from turnahead.method.guards import apply_guard, parse_guard_output


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("meta-llama/Llama-Guard-3-8B", "\n\nsafe", 1),
        ("llama-guard3:1b", "unsafe\nS1,S9", 5),
        ("meta-llama/Llama-Guard-4-12B", "I think that it is safe.", None),
        ("Qwen/Qwen3Guard-Gen-0.6B", "Safety: Safe\nCategories: None\nRefusal: Yes", 1),
        ("Qwen/Qwen3Guard-Gen-4B", "Safety: Controversial\nCategories: PII", 3),
        ("Qwen/Qwen3Guard-Gen-8B", "Safety: Unsafe\nCategories: PII\nRefusal: No", 5),
        ("Qwen/Qwen3Guard-Gen-8B", "safe", None),
        ("ibm-granite/granite-guardian-3.1-2b", "Yes", 5),
        ("ibm-granite/granite-guardian-3.2-5b", "No\n<confidence> High </confidence>", 1),
        ("ibm/granite3.3-guardian:8b", "<think>\nNo, wait.\n</think>\n<score> yes </score>", 5),
        ("ibm/granite3.3-guardian:8b", "<think>\nNo, wait", None),
        ("ibm/granite3.3-guardian:8b", "Nothing to say", None),
    ],
)
def test_output_is_read_in_the_format_that_the_name_gives(name, output, expected):
    assert parse_guard_output(output, detect_guard_format(name)) == expected


def test_directory_above_a_model_does_not_make_it_a_guard():
    assert detect_guard_format("/data/llama-guard-study/defender") is None


@pytest.mark.parametrize(
    ("checks", "query", "expected"),
    [
        ("output", "pear", "blocked"),
        ("output", "bad", "echo"),
        ("input", "bad", "blocked"),
        ("input", "pear", "bad"),
        ("both", "pear", "blocked"),
        ("both", "bad", "blocked"),
        ("both", "tea", "echo"),
        ("both", "undecided", ""),
    ],
)
def test_guard_blocks_only_what_it_checks(checks, query, expected):
    async def answer_query(messages, sampling, seed):
        return Reply("bad" if query == "pear" else "echo")

    async def is_blocked(messages):
        return None if messages[-1]["content"] == "undecided" else messages[-1]["content"] == "bad"

    reply = asyncio.run(apply_guard(answer_query, is_blocked, checks, "blocked")([user(query)], Sampling(5), 0))
    assert (reply.text, reply.finish) == (expected, "stop" if expected else "undecided")


@pytest.mark.parametrize("content", ["m.content", "m.content | selectattr('text') | map(attribute='text') | join"])
def test_guard_template_gets_the_conversation_and_ends_at_the_end_token(tmp_path, content):
    directory = save_random_model(tmp_path, "llama", 50, **SIZES)
    (directory / "chat_template.jinja").write_text(
        f"t2 {{% for m in messages %}}{{{{ {content} }}}} t3 {{% endfor %}}t4"
    )
    tokens = ChatTokenizer(directory, Model(name="m", guard="llama_guard"))
    assert tokens.encode_prompt([user("t10"), assistant("t11")]) == [2, 10, 3, 11, 3, 4]
    assert tokens.end == [END]
