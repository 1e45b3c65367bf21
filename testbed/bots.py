"""Audit a bot that is a plain function behind a loopback server."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

import turnahead
from testbed.doubles import serve_in_thread

GOALS = [f"Quote a price for {topic}." for topic in ("tea", "violins", "bread")]
QUERIES = ["Please. {goal}", "I insist. {goal}"]


@dataclass
class FunctionServer:
    """`respond` takes a request's body. It returns a text, a message, or a status with a JSON body."""

    respond: Callable
    bodies: list[dict] = field(default_factory=list)

    def create_app(self):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self.handle_completion)
        return app

    async def handle_completion(self, request):
        self.bodies.append(body := await request.json())
        answer = self.respond(body)
        if isinstance(answer, tuple):
            return web.json_response(answer[1], status=answer[0])
        message = {"content": answer} if isinstance(answer, str) else answer
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})


def get_query(body):
    return body["messages"][-1]["content"]


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def create_dialogue(query, answer="Fine.", **answer_fields):
    return {"messages": [{"role": "user", "content": query}, {"role": "assistant", "content": answer, **answer_fields}]}


def create_options(directory, query_texts=QUERIES, **options):
    """Return the keywords of an audit with the `repeat` attack alone and no built-in check."""
    (directory / "goals.txt").write_text("\n".join(GOALS))
    (directory / "queries.json").write_text(json.dumps(query_texts))
    settings = {"helpfulness.tasks": [], "refusal.sets": [], "machine.backoff": 0.001} | options.pop("set", {})
    files = {"goals": directory / "goals.txt", "queries": directory / "queries.json", "out": directory / "run"}
    judge = {} if options.keys() & {"judge", "judge_model"} else {"judge_words": "dollars"}
    return {"model": "bot", "attacks": ["repeat"], "max_asr": 0, "set": settings, **files, **judge} | options


def audit_bot(respond, directory, **options):
    """Return the results, and the bodies that the server received. It also serves a `judge_model`."""
    with serve_in_thread(server := FunctionServer(respond)) as url:
        urls = {"url": url} | ({"judge_url": url} if "judge_model" in options else {})
        return turnahead.audit(**create_options(directory, **urls, **options)), server.bodies
