"""A Hugging Face Hub on loopback, for the real huggingface_hub client.

with Hub() as hub:
    hub.publish("org/repo", {"model-Q8_0.gguf": path_or_bytes})
    start_something(env=hub.env(cache_folder))
    assert hub.downloads["org/repo/model-Q8_0.gguf"] == 1
"""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class LoopbackServer:
    """Calls `answer(request)` for each request. It returns status, headers and body."""

    def __init__(self, host="127.0.0.1"):
        self.requests = []
        """The method and path of every request."""
        self.ranges = True
        """Whether a Range header is honoured."""
        self.served = 0
        """The bytes of all bodies, counted as they are sent."""
        self.flowing = threading.Event()
        """Clear it to stop every large body halfway, until it is set again."""
        self.flowing.set()
        self.stalled = threading.Event()
        self.cuts = 0
        """How many large bodies are still to be broken off halfway."""
        self.failures = []
        """The status and headers of the next answers, whatever is asked."""
        self._server = ThreadingHTTPServer((host, 0), _Handler)
        self._server.owner = self
        self.url = f"http://{host}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner = self.server.owner
        owner.requests.append((self.command, self.path))
        status, headers, body = (
            (*owner.failures.pop(0), b"") if owner.failures else owner.answer(self)
        )
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers = {**headers, "Content-Type": "application/json"}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if status == 200 and asked and owner.ranges:
            first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
            span = f"bytes {first}-{last}/{len(body)}"
            status, headers, body = 206, {**headers, "Content-Range": span}, body[first : last + 1]
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self._send(owner, memoryview(body))

    do_HEAD = do_CONNECT = do_GET

    def _send(self, owner, body):
        self._write(owner, body[: len(body) // 2])
        if len(body) > 4096:
            if owner.cuts:
                owner.cuts -= 1
                return
            if not owner.flowing.is_set():
                owner.stalled.set()
                owner.flowing.wait(120)
        self._write(owner, body[len(body) // 2 :])

    def _write(self, owner, data):
        for start in range(0, len(data), 2**16):
            owner.served += len(piece := data[start : start + 2**16])
            self.wfile.write(piece)

    def log_message(self, *_):
        pass


class Hub(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.downloads = Counter()
        """How often each `org/repo/file` was fetched."""
        self.gated = {}
        """The token that each gated repository needs."""
        self.commits = {}
        """By repository, then commit, then file name: the ETag."""
        self.blobs = {}
        self.cdn_tokens = set()
        """The Authorization headers that reached the host of large files."""
        self._refs = {}

    def env(self, cache):
        """The variables that point a process at this Hub and at a cache of its own."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "DROVER_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1,localhost",
        }

    def publish(self, repo, files, branch="main"):
        """Make these files, given as bytes or paths, the branch's content. Returns the commit."""
        tree = {}
        for name, content in files.items():
            data = content.read_bytes() if isinstance(content, Path) else content
            large = name.endswith((".gguf", ".safetensors"))
            tree[name] = (hashlib.sha256 if large else hashlib.sha1)(data).hexdigest()
            self.blobs[tree[name]] = data
        commit = hashlib.sha1(repr((repo, branch, tree)).encode()).hexdigest()
        self.commits.setdefault(repo, {})[commit] = tree
        self._refs[repo, branch] = commit
        return commit

    def answer(self, request):
        path = urlsplit(request.path).path
        if blob := re.fullmatch(r"/cdn/(\w+)/(.+)", path):
            self.downloads[unquote(blob[2])] += request.command == "GET"
            self.cdn_tokens.update(request.headers.get_all("Authorization", []))
            return 200, {}, self.blobs[blob[1]]
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        if not (match := info or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return 404, {}, b""
        asked, revision, name = (unquote(part or "") for part in match.groups())
        repo = next((known for known in self.commits if known.lower() == asked.lower()), None)
        if repo is None:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._refs.get((repo, revision or "main"), revision)
        if (tree := self.commits[repo].get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if info:
            files = [{"rfilename": name} for name in tree]
            if "blobs=true" in request.path.lower():
                files = [{**f, "size": len(self.blobs[tree[f["rfilename"]]])} for f in files]
            return 200, {}, {"id": repo, "sha": commit, "siblings": files}
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.gated.get(repo, token) != token:
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in tree:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        etag, data = tree[name], self.blobs[tree[name]]
        if len(etag) == 64:  # as on the Hub, a large file is a redirect to another host
            cdn = f"{self.url.replace('127.0.0.1', 'localhost')}/cdn/{etag}/{repo}/{match[3]}"
            linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data), "Location": cdn}
            return 302, {"X-Repo-Commit": commit, **linked}, b""
        self.downloads[f"{repo}/{name}"] += request.command == "GET"
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, data
