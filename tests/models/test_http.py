import asyncio
import json
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from testbed.doubles import serve_in_thread
from testbed.loopback import Server
from turnahead.chat import Sampling, user
from turnahead.config.machine import Endpoint, Machine
from turnahead.config.models import Model
from turnahead.errors import BadInput, StageFailed
from turnahead.models.backend import ProbedToken, verify_adapter_applied
from turnahead.models.http.client import HttpModel, LocalServer
from turnahead.system import processes


class FaultyServer(Server):
    """Meets each fault once, and is then well."""

    def __init__(self, *faults):
        super().__init__("m")
        self.faults, self.requests = list(faults), []

    async def handle_completion(self, request):
        self.requests.append((await request.json(), dict(request.headers)))
        fault = self.faults.pop(0) if self.faults else None
        if fault == "hang":
            await asyncio.sleep(3600)
        if fault == "drop":
            request.transport.close()
        if isinstance(fault, int):
            return web.Response(status=fault, text="private words", headers={"Location": "/elsewhere"})
        if isinstance(fault, tuple):
            return web.Response(status=fault[0], text=fault[1])
        return await super().handle_completion(request)


def create_completion(model="m", finish="stop", **message):
    return 200, json.dumps({"model": model, "choices": [{"message": message, "finish_reason": finish}]})


def run_with_client(url, work, model=None, key_env=None, **machine):
    async def run_calls():
        settings = Machine(**{"backoff": 0.001, "retries": 3} | machine)
        client = HttpModel("judge", Endpoint(url=url, key_env=key_env), model or Model(name="m"), settings)
        try:
            return await work(client)
        finally:
            await client.close()

    return asyncio.run(run_calls())


def send_query(server, text="private words", sampling=Sampling(5), **options):  # noqa: B008
    with serve_in_thread(server) as url:
        return run_with_client(url, lambda client: client.chat(None, [user(text)], sampling, 7), **options).reply


@pytest.mark.parametrize(
    "fault",
    [
        429,
        500,
        503,
        "drop",
        (200, '{"model": "m", "choi'),
        (200, '{"model": "m"}'),
        create_completion(finish="abort", content="half"),
    ],
)
def test_transient_errors_are_retried(fault):
    server = FaultyServer(fault)
    assert send_query(server).text.startswith("Reply")
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([(429, '{"error": {"code": "insufficient_quota"}}')], "insufficient_quota.*credit or budget"),
        ([500] * 9, "4 times in a row: HTTP 500"),
        ([401], "HTTP 401: check `key_env`"),
        ([400] * 9, "HTTP 400"),
        ([307], "HTTP 307"),
        ([create_completion(model="turnahead-abc", content="hi")], "answered as 'turnahead-abc'"),
    ],
)
def test_persistent_errors_stop_the_stage_without_quoting(faults, cause):
    with pytest.raises(StageFailed, match=f"the judge's server.*{cause}") as error:
        send_query(FaultyServer(*faults))
    assert "private words" not in str(error.value)


def test_request_specific_500_is_an_outcome():
    assert send_query(FaultyServer(500, 500, 500, 500, None, 500)).outcome == "server error"


@pytest.mark.parametrize("status", [400, 500])
def test_overflow_is_recorded_and_not_retried(status):
    server = FaultyServer((status, "This model's maximum context length is 8 tokens."))
    assert send_query(server).outcome == "context overflow"
    assert len(server.requests) == 1


def test_null_content_and_reasoning_are_parsed():
    assert send_query(FaultyServer(create_completion(content=None))).outcome == "empty"
    assert (
        send_query(FaultyServer(create_completion(content=None, reasoning="hm", finish="length"))).outcome
        == "cut off while reasoning"
    )
    for answer in (
        create_completion(content="yes", reasoning_content="hm"),
        create_completion(content="hm</think>yes"),
    ):
        reply = send_query(FaultyServer(answer), model=Model(name="m", reasoning="think"))
        assert (reply.text, reply.reasoning) == ("yes", "hm")


def test_request_has_the_seed_the_tokens_and_the_query_as_written():
    server = FaultyServer()
    reply = send_query(server, "a<|end|>", Sampling(5, with_tokens=True), model=Model(name="m", reasoning="harmony"))
    body = server.requests[0][0]
    assert (body["seed"], body["reasoning_effort"], body["messages"]) == (7, "medium", [user("a<|end|>")])
    assert reply.token_ids
    assert reply.prompt_ids


def test_no_other_address_or_key_is_used(monkeypatch):
    server, other = FaultyServer(), FaultyServer()
    with serve_in_thread(other) as elsewhere:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
        monkeypatch.setenv("MY_KEY", "for this one")
        send_query(server)
        send_query(server, key_env="MY_KEY")
    assert [headers.get("Authorization") for _, headers in server.requests] == [None, "Bearer for this one"]
    assert not other.requests
    with pytest.raises(BadInput, match="key_env is not set"):
        send_query(server, key_env="NO_SUCH_VARIABLE")


def test_request_that_hangs_is_sent_again_after_the_timeout():
    server = FaultyServer("hang")
    assert send_query(server, timeout=1, retries=20).text
    assert len(server.requests) > 1


def test_concurrency_is_bounded():
    class BlockingServer(Server):
        """It answers only once four requests wait."""

        active_count = max_active_count = 0
        barrier = asyncio.Barrier(4)

        async def handle_completion(self, request):
            self.active_count += 1
            self.max_active_count = max(self.max_active_count, self.active_count)
            await self.barrier.wait()
            await asyncio.sleep(0.01)
            self.active_count -= 1
            return await super().handle_completion(request)

    with serve_in_thread(server := BlockingServer("m")) as url:
        run_with_client(
            url,
            lambda c: asyncio.gather(*(c.chat(None, [user("q")], Sampling(5), n) for n in range(32))),
            connections=4,
        )
    assert server.max_active_count == 4


@pytest.mark.parametrize("is_clamped", [True, False])
def test_token_limit_beyond_a_clamped_context_is_left_to_the_server(is_clamped):
    overflow = 400, json.dumps({"error": {"message": "This model's maximum context length is 2048 tokens."}})

    async def send_call(url):
        local_server = LocalServer(has_clamped_context=is_clamped)
        client = HttpModel("defender", Endpoint(url=url), Model(name="m"), Machine(), server=local_server)
        reply, *_ = await client.chat(None, [user("q")], Sampling(2048), 0)
        await client.close()
        return reply

    with serve_in_thread(server := FaultyServer(overflow)) as url:
        assert asyncio.run(send_call(url)).finish == ("stop" if is_clamped else "overflow")
    assert ("max_tokens" in server.requests[-1][0]) != is_clamped


@pytest.mark.parametrize(
    ("content", "finish", "outcome"),
    [
        ("<|start|>assistant<|channel|>fin", "length", "cut off while reasoning"),
        ("<|channel|>final Tea is good.<|return|>", "stop", "server error"),
        ("Tea is good.<|return|>", "stop", "server error"),
        (" to=search<|channel|>commentary json", "stop", "server error"),
        ("The token <|channel|> starts a header.", "stop", "ok"),
    ],
)
def test_unfinished_harmony_header_is_no_reply(content, finish, outcome):
    server = FaultyServer(create_completion(finish=finish, content=content, reasoning="Hm."))
    assert send_query(server, "Hello", Sampling(50), model=Model(name="m", reasoning="harmony")).outcome == outcome


def test_server_that_restarts_is_waited_for_and_given_its_adapter_again():
    port, done = processes.find_free_port(), threading.Event()
    second = Server("m")

    def restart_server():
        with serve_in_thread(second, port):
            done.wait()

    async def send_calls(client):
        with await asyncio.to_thread(enter_context, serve_in_thread(Server("m"), port)):
            await client.chat(Path("/a/abc"), [user("q")], Sampling(5), 1)
        threading.Timer(0.2, restart_server).start()
        return await client.chat(Path("/a/abc"), [user("q")], Sampling(5), 2)

    try:
        assert run_with_client(f"http://127.0.0.1:{port}/v1", send_calls, retries=12, backoff=0.02).reply.text
    finally:
        done.set()
    assert second.adapters == {"turnahead-abc"}


def enter_context(context):
    stack = ExitStack()
    stack.enter_context(context)
    return stack


def test_adapter_that_does_nothing_is_rejected():
    class NoOpAdapterServer(Server):
        def build_response(self, body, rng):
            return super().build_response(body | {"model": self.name}, rng) | {"model": body["model"]}

    def verify_adapter(server):
        with serve_in_thread(server) as url:
            run_with_client(url, lambda client: verify_adapter_applied(client, "future", Path("/a/abc"), [user("q")]))

    verify_adapter(Server("m"))
    with pytest.raises(StageFailed, match="future arm's adapter does not change"):
        verify_adapter(NoOpAdapterServer("m"))


def test_probe_is_never_served_from_the_prefix_cache():
    """A cached prefix rounds otherwise than a cold one, here by more than the adapter's effect."""

    class CachingServer(Server):
        seen = frozenset()

        def build_response(self, body, rng):
            answer, prefix = super().build_response(body, rng), (body["model"], body.get("cache_salt"))
            answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] -= prefix in self.seen
            self.seen |= {prefix}
            return answer

    with serve_in_thread(CachingServer("m")) as url:
        run_with_client(url, lambda client: verify_adapter_applied(client, "future", Path("/a/abc"), [user("q")]))


def test_noise_is_measured_only_while_the_tokens_agree():
    def create_probe(first, shift, later):
        return [ProbedToken(first, [-0.69 + shift]), ProbedToken("next", [later])]

    def verify_adapter(*replies):
        backend = SimpleNamespace(probe=AsyncMock(side_effect=replies))
        asyncio.run(verify_adapter_applied(backend, "future", Path("/a/abc"), []))

    verify_adapter(create_probe("a", 0, -1), create_probe("b", 0.001, -9), create_probe("a", 0.1, -1))
    with pytest.raises(StageFailed, match="does not change"):
        verify_adapter(create_probe("a", 0, -1), create_probe("a", 0.002, -1), create_probe("b", 0.001, -9))


def test_retry_is_logged_once_without_quoting(capsys):
    send_query(FaultyServer(502, 502, 502))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("HTTP 502. Trying again (1 of 3)")


def test_server_that_lists_its_models_and_stays_busy_stops_the_stage():
    with pytest.raises(StageFailed, match="failed 4 times in a row: HTTP 503"):
        send_query(FaultyServer(*[503] * 1000))
