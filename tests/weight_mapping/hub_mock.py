"""A small imitation of the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path, self.headers.get("Range")))
        api, repo, action, revision, name = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.*))?)?", path
        ).groups()
        files = self.server.repos.get(repo)
        if refusal := self.server.refuse(self.command, path):
            return self.answer(refusal[0], b"{}", refusal[1])
        if files is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", self.server.commit):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if api and action == "tree":
            listing = [
                {"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in files.items()
            ]
            return self.answer(200, json.dumps(listing).encode())
        if api:
            info = {
                "id": repo,
                "sha": self.server.commit,
                "siblings": [{"rfilename": name} for name in files],
            }
            return self.answer(200, json.dumps(info).encode())
        if repo.endswith("/gated"):
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        tag = {"ETag": f'"{digest(files[name])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, files[name][int(span[1]) : int(span[2]) + 1], tag)
        return self.answer(200, files[name], tag)

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": self.server.commit,
            **dict(headers),
        }.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(repos, cache):
    """Point huggingface_hub at these repositories (name -> file name -> bytes), with an empty cache."""
    from huggingface_hub import constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.repos, server.requests = repos, []
        server.commit, server.refuse = COMMIT, lambda method, path: None
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(hf_api.api, "endpoint", url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            huggingface_hub.close_session()


def downloaded(server):
    """The files that were fetched whole."""
    whole = (path for method, path, span in server.requests if method == "GET" and span is None)
    return {path.split("/", 5)[5] for path in whole if "/resolve/" in path}
