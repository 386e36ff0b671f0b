"""A stand-in for the Hugging Face Hub on loopback: enough of its HTTP interface to push and to download."""

import base64
import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

TOKEN = "stand-in-token"


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)  # earlier states of the repository, by name
    gated: bool = False  # whether its files are withheld; as on the Hub, anyone may list them

    @property
    def commit(self):
        return _oid(repr(sorted((name, _oid(content)) for name, content in self.files.items())).encode())

    def at(self, revision):
        states = {"main": self, **self.tags}
        return (states | {state.commit: state for state in states.values()}).get(revision)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.downloads = []
        self.failure = None  # an HTTP status that answers every download

    def publish(self, name, folder, tag=None):
        """Replace the main branch. Tags stay."""
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        tags = self.repositories.get(name, Repository()).tags | ({tag: Repository(files=files)} if tag else {})
        self.repositories[name] = Repository(files=files, tags=tags)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.failure:
            return self.reply({"error": "Out of order"}, self.server.failure)
        parts = [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]
        api = parts[:2] == ["api", "models"]
        parts = parts[2:] if api else parts
        name, repository = "/".join(parts[:2]), self.server.repositories.get("/".join(parts[:2]))
        if repository is None:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        if repository.gated and not api:
            return self.reply({"error": "Access is restricted"}, 403, {"X-Error-Code": "GatedRepo"})
        if (repository := repository.at(parts[3] if parts[3:] else "main")) is None:
            return self.reply({"error": "Invalid rev id"}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.files
        if api and parts[2:3] == ["tree"]:
            return self.reply([{"type": "file", "path": k, "size": len(v), "oid": _oid(v)} for k, v in files.items()])
        if api:
            siblings = [{"rfilename": file} for file in files]
            return self.reply(
                {"id": name, "sha": repository.commit, "private": repository.private, "siblings": siblings}
            )
        file, headers = "/".join(parts[4:]), {"X-Repo-Commit": repository.commit}
        if file not in files:
            return self.reply({"error": "Entry not found"}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(file)
        return self.reply(files[file], 200, headers | {"ETag": f'"{_oid(files[file])}"'})

    do_HEAD = do_GET

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in self.server.repositories else 200
            private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repositories.setdefault(name, Repository(private))
            return self.reply({"url": f"{self.server.url}/{name}"}, status)
        _, _, _, owner, name, action, _ = path.split("/")
        if action == "preupload":
            modes = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.reply({"files": modes})
        repository = self.server.repositories[f"{owner}/{name}"]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        commit = repository.commit
        return self.reply({"commitUrl": f"{self.server.url}/{owner}/{name}/commit/{commit}", "commitOid": commit})

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *args):
        pass


@lru_cache
def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def stand_in_hub(monkeypatch, cache):
    """Serve a Hub, and point huggingface_hub at it. Meanwhile no other address can be reached, or even looked up."""
    from huggingface_hub import close_session, hf_api

    hub, lookup = Hub(), socket.getaddrinfo

    def only_the_stand_in(host, port, *args, **kwargs):
        assert (host, port) == hub.server_address, f"{host}:{port} is not the stand-in"
        return lookup(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first address
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        close_session()
        hub.shutdown()
        hub.server_close()
