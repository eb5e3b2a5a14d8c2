"""A Hugging Face hub on loopback, for the real client. It has one repository, `NAME`."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

NAME = "some/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.main, self.requests, self.gated = {}, "", [], False
        self.outage = set()
        """The numbers of the requests, from 1, that get a 503."""
        self.downloads = []
        """The files that were asked for whole."""
        self.serves_ranges = True
        self.is_slow = lambda: False
        """While this is true, a body is sent in small pieces."""

    def push(self, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if len(hub.requests) in hub.outage:
            return self.answer(503)
        asked = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not asked:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, file = asked.groups()
        commit = hub.main if revision in (None, "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            tree = [{"type": "file", "path": at, "size": len(data), "oid": _oid(data)} for at, data in files.items()]
            return self.answer(200, body=json.dumps(tree).encode())
        if kind != "resolve":
            about = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, body=json.dumps(about).encode())
        if hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        about = {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[file])}"'}
        if (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and hub.serves_ranges:
            return self.answer(206, about, files[file][int(part[1]) : int(part[2]) + 1])
        if self.command == "GET" and not part:
            hub.downloads.append(file)
        return self.answer(200, about, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The client may have wanted only the start.
                while body and self.server.is_slow():
                    self.wfile.write(body[:512])
                    body = body[512:]
                    time.sleep(0.02)
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(cache, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        url, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        try:
            yield hub
        finally:
            hub.shutdown()
