"""A small Hub on loopback, which answers as huggingface_hub's source expects.

pytest loads this before anything imports huggingface_hub, which reads its settings once. So no test can reach the real
Hub, or the developer's token and cache.
"""

import base64
import hashlib
import json
import os
import re
import socket
import tempfile
import threading
import time
import types
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

TOKEN, READ_TOKEN = "hf_writeSECRETtoken", "hf_readSECRETtoken"
ROLES = {TOKEN: "write", READ_TOKEN: "read"}
USER, ORGANIZATION = "user", "team"
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


class Refusal(Exception):
    def __init__(self, status, message, code=None, **body):
        self.reply = status, {"error": message, **body}, {"X-Error-Message": message, "X-Error-Code": code}


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    """Each one's files, by its hash, oldest first."""
    refs: dict = field(default_factory=dict)

    def commit(self, ref, files):
        sha = hashlib.sha1(repr((id(self), len(self.commits), sorted(files))).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = files, sha
        return sha

    def sha(self, revision):
        sha = self.refs.get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


def is_lfs(path):
    return path.endswith((".safetensors", ".bin"))


def object_id(path, content):
    if is_lfs(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.repos, self.blobs = {}, {}
        self.faults = {}  # for a step, such as "commit": a status to answer, "drop", or a function to call first

    def add(self, name, files, private=False):
        self.repos[name] = Repo(private)
        return self.repos[name].commit("main", {".gitattributes": b"*.safetensors filter=lfs\n", **files})


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("GET", "/api/whoami-v2", "whoami"),
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("GET", f"/api/models/{REPO}(/revision/(?P<revision>[^/]+))?", "info"),
        ("GET", f"/api/models/{REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", "tree"),
        ("POST", f"/api/models/{REPO}/branch/(?P<branch>[^/]+)", "branch"),
        ("POST", f"/api/models/{REPO}/preupload/(?P<revision>[^/]+)", "preupload"),
        ("POST", f"/api/models/{REPO}/commit/(?P<revision>[^/]+)", "commit"),
        ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", "/lfs/(?P<oid>[0-9a-f]{64})", "put"),
        ("GET", f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
    )

    def serve(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.role = ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        try:
            step, parts = self.route(url.path)
            fault, size = self.server.faults.get(step), int(self.headers.get("Content-Length", 0))
            self.body = self.rfile.read(size // 2 if fault == "drop" else size)
            if fault == "drop":
                return self.connection.shutdown(socket.SHUT_RDWR)
            if isinstance(fault, int):
                raise Refusal(fault, "Invalid credentials in Authorization header" if fault == 401 else "It broke")
            if fault:
                fault()
            result = getattr(self, step)(**parts)
            status, content, headers = result if isinstance(result, tuple) else (200, result, {})
        except Refusal as refusal:
            status, content, headers = refusal.reply
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass

    def route(self, path):
        for method, pattern, step in self.ROUTES:
            if method == self.command.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                return step, {name: unquote(value) for name, value in match.groupdict().items() if value is not None}
        raise Refusal(404, "Not found", "RepoNotFound")

    def authorize(self, repo=None):
        """The token must be known and, given a repo, allowed to write there."""
        if self.role is None:
            raise Refusal(401, "Invalid credentials in Authorization header")
        if repo and (self.role != "write" or repo.split("/")[0] not in (USER, ORGANIZATION)):
            raise Refusal(403, "You don't have the rights to write there")

    def find(self, repo):
        found = self.server.repos.get(repo)
        if found is None or (found.private and self.role is None):
            raise Refusal(404 if self.role else 401, "Repository not found", "RepoNotFound")
        return found

    def whoami(self):
        self.authorize()
        return {"name": USER, "orgs": [{"name": ORGANIZATION}], "auth": {"accessToken": {"role": self.role}}}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        self.authorize(name)
        if name in self.server.repos:
            raise Refusal(409, "You already created this model repo", url=f"{self.server.url}/{name}")
        self.server.add(name, {}, private=asked.get("visibility") == "private" or bool(asked.get("private")))
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        try:
            yaml.safe_load(json.loads(self.body)["content"].split("\n---\n")[0])
        except yaml.YAMLError as error:
            raise Refusal(400, "Invalid metadata", errors=[{"message": str(error)}]) from None
        return {"errors": [], "warnings": []}

    def info(self, repo, revision="main"):
        found = self.find(repo)
        siblings = [{"rfilename": path} for path in found.files(revision)]
        return {"id": repo, "sha": found.sha(revision), "private": found.private, "siblings": siblings}

    def tree(self, repo, revision, folder):
        files = {path: data for path, data in self.find(repo).files(revision).items() if path.startswith(folder)}
        if not files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [
            {"type": "file", "path": path, "size": len(data), "oid": object_id(path, data)}
            for path, data in files.items()
        ]

    def branch(self, repo, branch):
        self.authorize(repo)
        refs = self.find(repo).refs
        if branch in refs:
            raise Refusal(409, "Reference already exists")
        refs[branch] = refs["main"]
        return {}

    def preupload(self, repo, revision):
        self.authorize(None if "create_pr" in self.query else repo)
        there = self.find(repo).files(revision)
        return {
            "files": [
                {"path": path, "uploadMode": "lfs" if is_lfs(path) else "regular", "shouldIgnore": False}
                | ({"oid": object_id(path, there[path])} if path in there else {})
                for path in (file["path"] for file in json.loads(self.body)["files"])
            ]
        }

    def batch(self, repo):
        self.authorize()
        objects = json.loads(self.body)["objects"]
        for one in objects:
            if one["oid"] not in self.server.blobs:
                one["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{one['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.blobs[oid] = self.body
        return b""

    def commit(self, repo, revision):
        as_request = "create_pr" in self.query
        self.authorize(None if as_request else repo)
        found = self.find(repo)
        files = dict(found.files(revision))
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != found.sha(revision):
                    raise Refusal(412, "A commit has happened since")
                case "file", {"path": path, "content": content}:
                    files[path] = base64.b64decode(content)
                case "lfsFile", {"path": path, "oid": oid}:
                    files[path] = self.server.blobs[oid]
                case "deletedFile", {"path": path}:
                    del files[path]
        number = 1 + sum(ref.startswith("refs/pr/") for ref in found.refs)
        sha, url = found.commit(f"refs/pr/{number}" if as_request else revision, files), f"{self.server.url}/{repo}"
        request = f"{url}/discussions/{number}" if as_request else None
        return {"commitUrl": f"{url}/commit/{sha}", "commitOid": sha, "pullRequestUrl": request}

    def resolve(self, repo, revision, path):
        found = self.find(repo)
        if path not in (files := found.files(revision)):
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return 200, files[path], {"X-Repo-Commit": found.sha(revision), "ETag": f'"{object_id(path, files[path])}"'}


SERVER, HOME = Hub(), tempfile.TemporaryDirectory()
for inherited in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN_PATH", "HF_DATASETS_CACHE", "TRANSFORMERS_OFFLINE"):
    os.environ.pop(inherited, None)
# With Xet on, the client would never fall back on LFS.
os.environ.update(HF_ENDPOINT=SERVER.url, HF_HOME=HOME.name, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1")
os.environ["no_proxy"] = "127.0.0.1"


@pytest.fixture(scope="session", autouse=True)
def running_hub():
    from huggingface_hub import constants

    assert SERVER.url == constants.ENDPOINT
    threading.Thread(target=SERVER.serve_forever, daemon=True).start()
    with HOME, SERVER:
        yield SERVER
        SERVER.shutdown()


@pytest.fixture
def hub(running_hub, monkeypatch):
    """Empty, and with a client that does not wait between retries."""
    from huggingface_hub.utils import _http

    monkeypatch.setattr(_http, "time", types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    running_hub.reset()
    return running_hub
