"""Wait for a server that was started, and have vLLM score a given text."""

import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from turnahead.errors import StageFailed
from turnahead.models.http.client import HttpModel

_POLL_INTERVAL = 600


def wait_until_healthy(process: subprocess.Popen[bytes], port: int) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _POLL_INTERVAL
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), without_proxy.open(f"http://127.0.0.1:{port}/health"):
            return True
        time.sleep(0.2)
    return False


async def fetch_log_probabilities(
    server: HttpModel, adapter: Path | None, prompt: list[int], reply: list[int]
) -> list[float]:
    """Return the log-probability of each token of `reply`. The kit's own client loads the adapter."""
    body = {"model": await server._get_served_name(adapter), "prompt": prompt + reply}
    answer = await server._transport.send("completions", body | {"max_tokens": 1, "prompt_logprobs": 0}, lambda _: None)
    if answer.status != 200:
        raise StageFailed(f"vLLM does not score a given text ({answer.cause})")
    locations = answer.value["choices"][0]["prompt_logprobs"][len(prompt) :]
    return [location[str(token)]["logprob"] for location, token in zip(locations, reply, strict=True)]
