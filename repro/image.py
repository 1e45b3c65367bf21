"""Build an image from the Dockerfile, through the docker SDK."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from repro.launch import CHECKOUT, PROXY_VARIABLES
from turnahead.digests import digest, digest_file
from turnahead.errors import BadInput
from turnahead.system.log import get_logger

logger = get_logger(__name__)

BASES = {
    "cpu": "docker.io/library/python:3.14-slim-trixie",
    "cuda": "docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04"
    "@sha256:5dc1bca23d05bd37b011be68ec470c03b403a5da07ec3a86e41af9470e9d0cc6",
}
_SYSTEM_PACKAGES = {"cpu": "", "cuda": "g++ python3-dev"}
"""vLLM compiles kernels at run time."""


def digest_sources() -> str:
    """Return a digest of all files in an image, so that a changed checkout never runs in a stale one."""
    entries = [line[1:] for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    roots = [CHECKOUT / entry for entry in ("Dockerfile", *entries) if entry != "README.md"]
    files = [path for root in roots for path in (root, *root.rglob("*")) if path.is_file() and path.suffix != ".pyc"]
    return digest({str(path.relative_to(CHECKOUT)): digest_file(path) for path in files}, BASES, _SYSTEM_PACKAGES)[:12]


def build_arguments(target: str, base: str | None) -> dict[str, str]:
    arguments = {"TARGET": target, "BASE": base or BASES[target], "SYSTEM_PACKAGES": _SYSTEM_PACKAGES[target]}
    # Both engines know these arguments without a declaration, and keep them out of the image's history.
    proxies = {name: value for name, value in os.environ.items() if name.upper() in PROXY_VARIABLES}
    # pip fetches the host's settings from loopback, which no proxy can reach.
    for name in ("no_proxy", "NO_PROXY") if proxies else ():
        exempt = proxies.get(name) or proxies.get(name.swapcase())
        arguments[name] = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    return proxies | arguments


def get_image_tag(target: str, base: str | None) -> str:
    return f"localhost/turnahead:{target}-{digest_sources()}" + (f"-{digest(base)[:6]}" if base else "")


def build_image(client: Any, target: str, base: str | None) -> None:
    tag = get_image_tag(target, base)
    logger.info(f"building {tag}; the first build takes some minutes")
    last: deque[str] = deque(maxlen=15)
    with _serve_pip_settings() as address:
        arguments = build_arguments(target, base) | ({"HOST_PIP": address} if address else {})
        options = {"buildargs": arguments, "network_mode": "host", "rm": True, "forcerm": True, "decode": True}
        for event in client.api.build(path=str(CHECKOUT), tag=tag, **options):
            if line := event.get("stream", "").strip():
                last.append(line)
                if line.upper().startswith(("STEP", "[")) and "STEP" in line.upper():
                    logger.info(line[:110])
            if "error" in event:
                raise BadInput(
                    "\n".join([*last, f"the image could not be built: {event['error'].strip()}"])
                    + "\nGive --base a Debian or Ubuntu image that this host has, or use --runtime native"
                )


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass

    def list_directory(self, path: Any) -> Any:
        return self.send_error(404) if self.path == "/" else super().list_directory(path)


@contextmanager
def _serve_pip_settings() -> Iterator[str | None]:
    """Serve the host's index, wheel directories and CA bundle on loopback while the build runs, if it has any."""
    provided = {key: os.environ.get(f"PIP_{key.upper().replace('-', '_')}") for key in ("index-url", "extra-index-url")}
    links, certificate = os.environ.get("PIP_FIND_LINKS", "").split(), os.environ.get("PIP_CERT")
    if not (links or certificate or any(provided.values())):
        yield None
        return
    with tempfile.TemporaryDirectory() as root:
        # The address is a build argument, so the same settings must give the same one, or no layer is ever reused.
        directory, handler = Path(root) / digest(provided, links, certificate), partial(_QuietHandler, directory=root)
        try:
            server = ThreadingHTTPServer(("127.0.0.1", 20_000 + int(directory.name, 16) % 10_000), handler)
        except OSError:
            server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        address = f"http://127.0.0.1:{server.server_port}/{directory.name}"
        directory.mkdir()
        (directory / "ca.pem").write_bytes(Path(certificate).read_bytes() if certificate else b"")
        for number, link in enumerate(links):
            if Path(link).is_dir():
                (directory / str(number)).symlink_to(Path(link).absolute())
                links[number] = f"{address}/{number}/"
        settings = provided | {"find-links": " ".join(links)}
        (directory / "pip.conf").write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items() if v))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()
            server.server_close()
