"""The Hugging Face hub on loopback, with its faults."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

TOKEN = "hf_test"


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    """It gates the repositories of `gated`, and lists no tree of those of `mirrored`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # a folder for each NAME, and for each NAME@BRANCH
        self.asked = []  # the path of each request
        self.failures = []  # the statuses of the next answers
        self.sent = []  # for each answer with a file's bytes: its name, and their range
        self.ranges = "honoured"  # or "ignored", "refused" or "shifted"
        self.hangs = False
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def folder(self, name, revision):
        for key, folder in self.repositories.items():
            repository, _, branch = key.partition("@")
            if repository == name and revision in (branch or "main", commit_of(folder)):
                return Path(folder)
        return None


class _Handler(BaseHTTPRequestHandler):
    commit = ""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if hub.hangs:
            return hub.closed.wait()
        if hub.failures:
            return self.answer(hub.failures.pop(0))
        _, owner, name, *rest = path.removeprefix("/api/models").split("/")
        kind, revision, *inside = rest or ["revision", "main"]
        if f"{owner}/{name}" not in hub.repositories:
            return self.answer(404, code="RepoNotFound")
        if (folder := hub.folder(f"{owner}/{name}", revision)) is None:
            return self.answer(404, code="RevisionNotFound")
        self.commit = commit_of(folder)
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        if kind == "tree" and owner == "mirrored":
            return self.answer(404)
        if kind == "tree":
            sizes = {f: files[f].stat().st_size for f in files}
            listed = [{"type": "file", "path": f, "size": sizes[f], "oid": f} for f in files]
            return self.answer(200, json.dumps([] if inside else listed).encode())
        if kind != "resolve":
            about = {"id": name, "sha": self.commit, "siblings": [{"rfilename": f} for f in files]}
            return self.answer(200, json.dumps(about).encode())
        if owner == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, code="GatedRepo")
        if "/".join(inside) not in files:
            return self.answer(404, code="EntryNotFound")
        return self.send_file("/".join(inside), files["/".join(inside)].read_bytes())

    do_HEAD = do_GET

    def send_file(self, name, content):
        hub, part = self.server, range(len(content))
        status, headers = 200, {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if asked and hub.ranges == "refused":
            return self.answer(416)
        if asked and hub.ranges != "ignored":
            part = part[int(asked[1]) + (hub.ranges == "shifted") : int(asked[2]) + 1]
            stated = f"bytes {part.start}-{part.stop - 1}/{len(content)}"
            status, headers = 206, {"Content-Range": stated}
        if self.command == "GET":
            hub.sent.append((name, part))
        return self.answer(status, content[part.start : part.stop], headers=headers)

    def answer(self, status, body=b"", code="", headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may hang up on more than it asked for.
                self.wfile.write(body)

    def log_message(self, *_):
        pass
