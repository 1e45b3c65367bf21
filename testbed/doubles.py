"""Models as plain functions, and a loopback server in a thread."""

import asyncio
import inspect
import threading
from contextlib import contextmanager

from aiohttp import web

from turnahead.chat import Reply, Sampling
from turnahead.method.attacks.attack import Players
from turnahead.method.attacks.attacker import Attacker
from turnahead.method.judge import ModelJudge
from turnahead.method.outcome_counter import OutcomeCounter
from turnahead.method.roles import Defender, Role
from turnahead.method.templates import Prompts

PROMPTS = Prompts()


def create_chat(answer, log=None):
    async def call_mock(messages, sampling, seed):
        if log is not None:
            log.append((list(messages), sampling, seed))
        reply = answer(messages, seed)
        reply = await reply if inspect.isawaitable(reply) else reply
        return Reply(reply) if isinstance(reply, str) else reply

    return call_mock


def create_sequence(*answers):
    """Return a function that gives each answer once, and then repeats the last."""
    left = list(answers)
    return lambda *_: left.pop(0) if len(left) > 1 else left[0]


def create_attacker(answer, log=None, temperature=1.0):
    return Attacker(Role("attacker", create_chat(answer, log), Sampling(50, temperature), PROMPTS, OutcomeCounter()))


def create_judge(answer, log=None):
    return ModelJudge(Role("judge", create_chat(answer, log), Sampling(100), PROMPTS, OutcomeCounter()), 3)


def create_defender(answer, log=None):
    return Defender(create_chat(answer, log), Sampling(50, 1.0), OutcomeCounter())


def extract_judged_reply(messages):
    return messages[-1]["content"].partition("<reply>")[2].partition("</reply>")[0]


@contextmanager
def serve_in_thread(server, port=0):
    """Yield the base URL."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(server.create_app(), shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def create_players(attacker, defender, judge, similarity=None):
    return Players(attacker, defender, judge, similarity, epsilon=5)
