"""A Hugging Face Hub on loopback, for the real client. Large files come only through Xet, as they do for users.

It follows the Hub's API and the Xet download protocol (huggingface.co/docs/xet), as far as a download needs them.
"""

import hashlib
import os
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import hf_xet
from aiohttp import web

_LARGE = (".safetensors", ".bin", ".parquet", ".msgpack", "tokenizer.json")
_CHUNK_BYTES = 64 * 1024
_XORB_BYTES = 512 * _CHUNK_BYTES
"""A xorb is a run of chunks, each behind a header of 8 bytes."""
_HEADER_BYTES = 8


@dataclass
class File:
    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def large(self) -> bool:
        return self.path.name.endswith(_LARGE)

    @cached_property
    def git_id(self) -> str:
        return hashlib.sha1(b"blob %d\0" % self.size + self.path.read_bytes()).hexdigest()

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    @cached_property
    def xet_hash(self) -> str:
        return hf_xet.hash_files([str(self.path)])[0].hash


@dataclass
class Repository:
    files: dict[str, File]
    commit: str
    gated: bool


class Hub:
    TOKEN = "hf_for_the_loopback_hub"

    def __init__(self) -> None:
        self.repositories: dict[tuple[str, str], Repository] = {}
        self.plain_files: dict[str, Path] = {}
        """Served under /raw, as GitHub serves files."""
        self.requests: list[str] = []

    def publish(self, name: str, directory: Path, kind: str = "model", commit: str = "", gated: bool = False) -> None:
        files = {
            str(path.relative_to(directory)): File(path) for path in sorted(directory.rglob("*")) if path.is_file()
        }
        contents = "".join(file.git_id for file in files.values())
        self.repositories[kind, name] = Repository(files, commit or hashlib.sha1(contents.encode()).hexdigest(), gated)

    def create_app(self) -> web.Application:
        @web.middleware
        async def record_request(request, handler):
            self.requests.append(request.path)
            return await handler(request)

        app = web.Application(middlewares=[record_request])
        api = "/api/{kind:model|dataset}s/{owner}/{name}"
        app.router.add_get(api, self._handle_info)
        app.router.add_get(api + "/revision/{revision}", self._handle_info)
        app.router.add_get(api + "/tree/{revision}", self._handle_tree)
        app.router.add_get(api + "/xet-read-token/{revision}", self._handle_xet_token)
        app.router.add_get("/{kind:dataset}s/{owner}/{name}/resolve/{revision}/{file:.+}", self._handle_resolve)
        app.router.add_get("/{owner}/{name}/resolve/{revision}/{file:.+}", self._handle_resolve)
        app.router.add_get("/v1/reconstructions/{hash}", self._handle_reconstruction)
        app.router.add_get("/xorbs/{hash}/{start}/{end}", self._handle_xorb)
        app.router.add_get("/raw/{file}", self._handle_plain_file)
        return app

    def _find_repository(self, request: web.Request) -> Repository:
        location = request.match_info
        result = self.repositories.get((location.get("kind", "model"), f"{location['owner']}/{location['name']}"))
        if result is None:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RepoNotFound"})
        if location.get("revision", "main") not in ("main", result.commit):
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return result

    async def _handle_info(self, request: web.Request) -> web.Response:
        repository = self._find_repository(request)
        name = "{owner}/{name}".format(**request.match_info)
        siblings = [{"rfilename": path} for path in repository.files]
        return web.json_response({"id": name, "sha": repository.commit, "siblings": siblings})

    async def _handle_tree(self, request: web.Request) -> web.Response:
        rows = []
        for path, file in self._find_repository(request).files.items():
            row = {"type": "file", "path": path, "size": file.size, "oid": file.git_id}
            if file.large:
                row |= {"lfs": {"oid": file.sha256, "size": file.size, "pointerSize": 134}, "xetHash": file.xet_hash}
            rows.append(row)
        return web.json_response(rows)

    async def _handle_resolve(self, request: web.Request) -> web.StreamResponse:
        repository = self._find_repository(request)
        if repository.gated and request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "GatedRepo"})
        file = repository.files.get(request.match_info["file"])
        if file is None:
            raise web.HTTPNotFound(headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repository.commit})
        headers = {"X-Repo-Commit": repository.commit, "ETag": f'"{file.git_id}"'}
        if not file.large:
            return web.Response(body=file.path.read_bytes(), headers=headers)
        token_path = "/api/{kind}s/{owner}/{name}/xet-read-token/".format(**{"kind": "model", **request.match_info})
        headers |= {
            "X-Linked-Etag": f'"{file.sha256}"',
            "X-Linked-Size": str(file.size),
            "X-Xet-Hash": file.xet_hash,
            "Link": f'<{request.url.origin()}{token_path}{repository.commit}>; rel="xet-auth"',
        }
        # No bytes here: a client that has Xet turned off must not get by unnoticed.
        return web.Response(status=200 if request.method == "HEAD" else 404, headers=headers)

    async def _handle_xet_token(self, request: web.Request) -> web.Response:
        address, expiry = str(request.url.origin()), int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": address, "X-Xet-Access-Token": "a token", "X-Xet-Token-Expiration": str(expiry)}
        return web.json_response({"casUrl": address, "accessToken": "a token", "exp": expiry}, headers=headers)

    def _find_xet_file(self, request: web.Request) -> File:
        files = (file for repository in self.repositories.values() for file in repository.files.values())
        return next(file for file in files if file.large and file.xet_hash == request.match_info["hash"])

    async def _handle_reconstruction(self, request: web.Request) -> web.Response:
        """Respond with the xorbs that hold the requested range of a file. Each range gets its own."""
        file = self._find_xet_file(request)
        first, stop = request.http_range.start or 0, min(request.http_range.stop or file.size, file.size)
        if first >= file.size:
            raise web.HTTPRequestRangeNotSatisfiable
        terms, locations = [], {}
        for start in range(first, stop, _XORB_BYTES):
            end = min(start + _XORB_BYTES, stop)
            path = f"/xorbs/{file.xet_hash}/{start}/{end}"
            name, count = hashlib.sha256(path.encode()).hexdigest(), len(range(start, end, _CHUNK_BYTES))
            chunks = {"start": 0, "end": count}
            last_byte = end - start + count * _HEADER_BYTES - 1
            terms.append({"hash": name, "unpacked_length": end - start, "range": chunks})
            url = f"{request.url.origin()}{path}"
            locations[name] = [{"range": chunks, "url": url, "url_range": {"start": 0, "end": last_byte}}]
        return web.json_response({"offset_into_first_range": 0, "terms": terms, "fetch_info": locations})

    async def _handle_xorb(self, request: web.Request) -> web.Response:
        expected = slice(int(request.match_info["start"]), int(request.match_info["end"]))
        data, xorb = self._find_xet_file(request).path.read_bytes()[expected], bytearray()
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            size = len(chunk).to_bytes(3, "little")
            xorb += b"\0" + size + b"\0" + size + chunk  # Version 0, and no compression.
        return web.Response(body=xorb, status=206)

    async def _handle_plain_file(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(self.plain_files[request.match_info["file"]])


def build_user_environment(address: str, home: Path) -> dict[str, str]:
    """This process's variables without any of its own about the Hub, and with the loopback one as the Hub."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGINGFACE_"))}
    return kept | {"HF_ENDPOINT": address, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
