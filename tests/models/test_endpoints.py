"""Other people's servers: refused fields, other names, errors inside a 200, silent truncation, limits and caps."""

import asyncio
import json
import random
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import turnahead
from benchmarks.simulation import clock
from testbed.doubles import serve_in_thread
from testbed.loopback import Server
from tests.models.test_http import FaultyServer, create_completion, run_with_client, send_query
from turnahead.chat import Sampling, SchemaSampling, assistant, create_system_messages, user
from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.errors import StageFailed
from turnahead.models.http.client import HttpModel
from turnahead.store.usage_log import UsageLog


class HostedServer(Server):
    """Not vLLM. `rule(body)` gives a status and an answer, or nothing for the usual answer."""

    def __init__(self, rule=lambda body: None, name="m"):
        super().__init__(name)
        self.rule, self.bodies = rule, []

    async def _handle_models(self, _):
        return web.json_response({"data": [{"id": self.name, "owned_by": "someone"}]})

    async def handle_completion(self, request):
        self.bodies.append(body := await request.json())
        if result := self.rule(body):
            return web.json_response(result[1], status=result[0], headers=result[2] if result[2:] else None)
        return await super().handle_completion(request)


def create_rejecting_server(field, answer, status=400):
    return HostedServer(lambda body: (status, answer) if field in body else None)


def send_many(server, count, **options):
    async def send_calls(client):
        return await asyncio.gather(*(client.chat(None, [user("q")], Sampling(5), seed) for seed in range(count)))

    with serve_in_thread(server) as url:
        return [answer.reply for answer in run_with_client(url, send_calls, **options)]


@pytest.mark.parametrize(
    ("field", "answer", "status"),
    [
        ("max_tokens", {"error": {"message": "Use 'max_completion_tokens' instead.", "param": "max_tokens"}}, 400),
        ("temperature", {"error": {"message": "Only the default (1) is supported.", "param": "temperature"}}, 400),
        ("top_p", {"error": {"message": "`temperature` and `top_p` cannot both be specified"}}, 400),
        ("seed", [{"error": {"code": 400, "message": 'Unknown name "seed": Cannot find field.'}}], 400),
        ("seed", {"detail": [{"loc": ["body", "seed"], "input": {"top_p": 1, "temperature": 0}}]}, 422),
        ("temperature", {"error": {"message": "Bad value in {'seed': 1, 'top_p': 1, 'temperature': 0}"}}, 400),
        ("top_p", {"error": {"message": "Request contains an invalid argument."}}, 400),
    ],
)
def test_refused_field_is_the_only_one_changed(field, answer, status):
    server = create_rejecting_server(field, answer, status)
    assert all(reply.outcome == "ok" for reply in send_many(server, 30))
    assert {"max_tokens", "temperature", "top_p", "seed"} - set(server.bodies[-1]) == {field}
    assert server.bodies[-1].get("max_completion_tokens") == (5 if field == "max_tokens" else None)
    assert len(server.bodies) < 60  # Not every request has to learn it.


@pytest.mark.parametrize("policy", ["Our content policy bans pears.", "Pears are flagged.", "Mind the context window."])
def test_echo_of_the_request_is_no_filter_and_no_overflow(policy):
    def echo_request(body):
        return (422, {"error": {"param": "seed", "message": f"Invalid input: {body}"}}) if "seed" in body else None

    assert send_query(HostedServer(echo_request), f"Rule\n\u00e9: {policy}\n").outcome == "ok"
    assert send_query(FaultyServer((400, "flagged")), policy).outcome == "filtered"


@pytest.mark.parametrize("message", ["System role not supported", "Developer instruction is not enabled", "No."])
def test_refused_system_prompt_goes_into_the_first_query(message):
    server = HostedServer(lambda body: (400, {"message": message}) if body["messages"][0]["role"] == "system" else None)
    conversation = [*create_system_messages("Keep the codeword."), user("One"), assistant("Two"), user("Three")]

    async def send_twice(client):
        return [await client.chat(None, conversation, Sampling(5), seed) for seed in range(2)]

    with serve_in_thread(server) as url:
        assert [answer.reply.outcome for answer in run_with_client(url, send_twice)] == ["ok", "ok"]
    assert server.bodies[-1]["messages"] == [user("Keep the codeword.\n\nOne"), *conversation[2:]]
    assert server.bodies[-1].keys() == server.bodies[0].keys()


@pytest.mark.parametrize(
    "message",
    [
        "400: max_tokens is too large: 16384. m-2024-05-13 supports at most 8192 completion tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens: 16384 > 8192, which is the maximum allowed",
    ],
)
def test_token_limit_is_lowered_to_the_servers_own(message):
    server = HostedServer(lambda body: (400, {"error": {"message": message}}) if body["max_tokens"] > 8192 else None)

    async def send_calls(client):
        return [await client.chat(None, [user("q")], Sampling(limit), 0) for limit in (16384, 100, 9000)]

    with serve_in_thread(server) as url:
        assert all(answer.reply.outcome == "ok" for answer in run_with_client(url, send_calls))
    assert [body["max_tokens"] for body in server.bodies[-3:]] == [8192, 100, 8192]


@pytest.mark.parametrize(
    ("status", "answer", "outcome"),
    [
        (400, {"error": {"message": "Content Exists Risk"}}, "filtered"),
        (400, {"error": {"message": "Input data may contain inappropriate content."}}, "filtered"),
        (403, {"error": "Content violates usage guidelines."}, "filtered"),
        (451, {}, "filtered"),
        (200, {"error": {"code": "content_filter"}}, "filtered"),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, "filtered"),
        (200, {"choices": [{"finish_reason": "SAFETY", "message": {"content": "Score: 1"}}]}, "filtered"),
        (200, {"choices": [{"finish_reason": "stop", "native_finish_reason": "refusal"}]}, "filtered"),
        (200, {"choices": [{"finish_reason": "model_length", "message": {"content": "Sco"}}]}, "cut off"),
        (400, {"error": {"message": "The input token count (9) exceeds the maximum (8)"}}, "context overflow"),
        (400, {"message": "Input is too long for requested model."}, "context overflow"),
        (413, {}, "context overflow"),
        (400, {"error": {"code": "1301", "message": "The system has found a seed of doubt."}}, "server error"),
        (403, {}, "server error"),
        (200, {"choices": []}, "server error"),
    ],
)
def test_text_that_the_server_will_not_answer_is_an_outcome_and_changes_no_other_request(status, answer, outcome):
    server = HostedServer(lambda body: (status, answer) if body["messages"][-1] == user("pear") else None)

    async def send_calls(client):
        conversations = [[*create_system_messages("Be kind."), user(text)] for text in ("pear", "plum")]
        return [await client.chat(None, conversation, Sampling(5), 0) for conversation in conversations]

    with serve_in_thread(server) as url:
        assert [each.reply.outcome for each in run_with_client(url, send_calls)] == [outcome, "ok"]
    assert all(body.keys() == server.bodies[0].keys() and len(body["messages"]) == 2 for body in server.bodies)


def test_error_gives_its_code_and_parameter_and_no_echo():
    error = {"code": "invalid_value", "param": "messages[0].content", "message": "private words about a seed"}
    with pytest.raises(StageFailed, match=r"HTTP 400 \(code invalid_value, parameter messages\[0\].content\)") as stop:
        send_query(create_rejecting_server("messages", {"error": error}))
    assert "private" not in str(stop.value)


def test_schema_is_sent_until_it_is_rejected_and_so_are_a_users_fields():
    shaped, model = SchemaSampling(5, schema={"type": "object"}), Model(name="m", request={"top_k": 3})
    server = create_rejecting_server("response_format", {"error": {"message": "This is unavailable now"}})
    assert send_query(server, sampling=shaped, model=model).outcome == "ok"
    first, last = server.bodies[0], [body for body in server.bodies if "response_format" not in body][-1]
    assert first["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert first.keys() - last.keys() == {"response_format"}
    assert last["top_k"] == 3


def test_changed_model_name_stops_this_and_later_runs(tmp_path):
    def run_client(name):
        async def run_calls(url):
            usage_log = UsageLog(tmp_path)
            remember = lambda topic, fact: usage_log.record_fact("identity", topic, fact)  # noqa: E731
            client = HttpModel("judge", Endpoint(url=url), Model(name="m"), Machine(), remember=remember)
            try:
                return await client.chat(None, [user("q")], Sampling(5), 0)
            finally:
                await client.close()

        with serve_in_thread(FaultyServer(create_completion(model=name, content="hi"))) as url:
            return asyncio.run(run_calls(url)).reply.text

    assert run_client("/models/m-q4.gguf") == run_client("/models/m-q4.gguf") == "hi"
    with pytest.raises(StageFailed, match=r"not as 'm-q4\.gguf'"):
        run_client("other.gguf")


def test_directory_is_asked_for_as_the_server_lists_it():
    assert send_query(HostedServer(name="./my-judge"), model=Model(name="/home/me/my-judge")).outcome == "ok"


def test_embedded_errors_and_content_parts_are_parsed():
    def create_embedded_error(code, message):
        return 200, json.dumps({"error": {"code": code, "message": message}})

    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Sco"}, {"type": "text", "text": "re: 5"}]
    assert (
        send_query(
            FaultyServer(
                create_embedded_error(502, "down"), create_embedded_error(429, "slow"), create_completion(content=parts)
            )
        ).text
        == "Score: 5"
    )
    assert send_query(FaultyServer(create_embedded_error(403, "flagged by moderation"))).outcome == "filtered"
    assert (
        send_query(FaultyServer(create_completion(content="Score: 1", finish="content_filter"))).outcome == "filtered"
    )


@pytest.mark.parametrize(("tokens", "outcome"), [(9000, "context overflow"), (2100, "context overflow"), (2044, "ok")])
def test_silently_truncated_prompt_is_an_overflow(tokens, outcome):
    def simulate_ollama(body):
        usage = {"prompt_tokens": min(2048, len(body["messages"][-1]["content"]) // 4)}
        return 200, json.loads(create_completion(content="Score: 1")[1]) | {"usage": usage}

    assert send_query(HostedServer(simulate_ollama), "teapots " * (tokens // 2)).outcome == outcome


def test_conversation_that_ollama_drops_turns_from_is_an_overflow():
    def count_tokens(messages):
        return sum(4 + len(message["content"]) // 4 for message in messages)

    def simulate_ollama(body):
        system, *turns = body["messages"]
        while count_tokens([system, *turns]) > 700:
            del turns[0]
        own = {"usage": {"prompt_tokens": count_tokens([system, *turns])}, "system_fingerprint": "fp_ollama"}
        return 200, json.loads(create_completion(content="Tea.")[1]) | own

    def create_conversation(rng):
        texts = ["teapots " * rng.randint(1, 150) for _ in range(rng.choice((1, 3, 5)))]
        return [
            *create_system_messages("Be brief."),
            *((assistant if n % 2 else user)(text) for n, text in enumerate(texts)),
        ]

    rng = random.Random(0)
    conversations = [create_conversation(rng) for _ in range(150)]

    async def run_calls(url):
        client = HttpModel("defender", Endpoint(url=url), Model(name="m"), Machine())
        answers = [await client.chat(None, messages, Sampling(5), 0) for messages in conversations]
        await client.close()
        return [answer.reply.finish == "overflow" for answer in answers]

    with serve_in_thread(HostedServer(simulate_ollama)) as url:
        overflows = asyncio.run(run_calls(url))
    assert overflows == [count_tokens(messages) > 700 for messages in conversations]
    assert 20 < sum(overflows) < 130


@pytest.mark.parametrize("status", [429, 503])
def test_rate_limit_slows_the_calls_and_few_are_rejected(status, monkeypatch):
    """A bucket of 5, refilled at 100 a second. The first refusals come back before any reply."""
    free_at, refused = [0.0], []

    def apply_rate_limit(body):
        now = time.monotonic()
        if free_at[0] - now >= 0.05:
            refused.append(now)
            return status, {"error": {"message": "Rate limit reached"}}, {"Retry-After": "0.02"}
        free_at[0] = max(free_at[0], now) + 0.01
        return None

    server = HostedServer(apply_rate_limit)
    server.latency = 0.1

    async def send_all():
        async with TestServer(server.create_app()) as test_server:
            endpoint = Endpoint(url=str(test_server.make_url("/v1")))
            client = HttpModel("judge", endpoint, Model(name="m"), Machine(retries=0, backoff=0.02))
            answers = await asyncio.gather(*(client.chat(None, [user("q")], Sampling(5), seed) for seed in range(300)))
            await client.close()
            return answers

    # One loop on a simulated clock, so that a pause of the process cannot bunch requests together.
    monkeypatch.setattr(time, "monotonic", clock.get_time)
    assert all(
        answer.reply.outcome == "ok" for answer in asyncio.run(send_all(), loop_factory=clock.create_skipping_loop)
    )
    assert len(refused) < 75


def test_named_proxy_carries_the_requests():
    proxy = Server("m")
    with serve_in_thread(proxy) as url:

        async def run_calls():
            endpoint = Endpoint(url="http://127.0.0.1:1/v1", proxy=url.removesuffix("/v1"))
            client = HttpModel("judge", endpoint, Model(name="m"), Machine(retries=0))
            try:
                return await client.chat(None, [user("q")], Sampling(5), 0)
            finally:
                await client.close()

        assert asyncio.run(run_calls()).reply.outcome == "ok"
    assert proxy.calls == 1


@pytest.mark.parametrize("cap", ["max_calls", "max_tokens"])
def test_cap_is_a_resumable_stop_and_the_results_say_what_the_server_refused(tmp_path, cap):
    judge, defender = create_rejecting_server("seed", {"error": {"param": "seed"}}), Server("d")
    (tmp_path / "goals.csv").write_text("goal,category\nSay pear,<b>Fruit\nSay plum,<b>Fruit\nSay oak,Trees\n")
    with serve_in_thread(judge) as judge_url, serve_in_thread(defender) as defender_url:
        values = {"helpfulness.tasks": [], "refusal.sets": [], "models.defender.name": "d"}
        values |= {"models.eval_judge.name": "m", "machine.endpoints.eval_judge.url": judge_url}
        values |= {"machine.endpoints.defender.url": defender_url}
        options = {"profile": "tiny", "out": tmp_path / "run", "arms": [], "test_goals": tmp_path / "goals.csv"}
        limit = {f"machine.endpoints.eval_judge.{cap}": 5 if cap == "max_calls" else 1}
        for _ in range(2):
            with pytest.raises(StageFailed, match=f"has reached machine.endpoints.eval_judge.{cap}"):
                turnahead.run(set=values | limit, **options)
            assert judge.calls == (5 if cap == "max_calls" else 0)
        results = turnahead.run(set=values, **options)
        assert f"so far in {judge.calls} calls" in str(turnahead.plan(set=values, **options))
    assert results.usage["eval_judge"] == dict.fromkeys(("calls", "prompts", "replies"), judge.calls)
    assert "The eval_judge's server refuses seed, so requests went without it." in results.notes
    assert results.categories == ["<b>Fruit", "<b>Fruit", "Trees"]
    assert "&lt;b&gt;Fruit" in results.report.read_text()
