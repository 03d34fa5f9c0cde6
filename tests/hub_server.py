"""Enough of the Hugging Face Hub, on loopback, for the real client to log in, upload and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

TOKEN = "hf_loopbackTestToken"
COMMIT = "c" * 40
DROP, GATED = "drop the connection", "wait for access"


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=dict)

    def write_to(self, folder):
        folder.mkdir(parents=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return folder


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.requests = {}, {}, []
        self.role = "write"
        self.faults = {}  # Part of a path, to the status that answers it, or to DROP.


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        path = self.path.partition("?")[0]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, path))
        fault = next((fault for part, fault in self.server.faults.items() if part in path), None)
        if fault == DROP:
            return None
        if fault == GATED:
            reason = "Your request to access this repository is awaiting a review from its authors."
            return self.reply({"error": reason}, 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
        if fault:
            return self.reply({"error": "Refused"}, fault)
        if self.command != "PUT" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        routes = {
            "/api/whoami-v2": self.whoami,
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.reply({}),
            "/api/models/(.+)/preupload/main": self.preupload,
            "/api/models/(.+)/commit/main": self.commit,
            "/api/(?:models|datasets)/(.+)/tree/[^/]+": self.tree,
            "/api/(?:models|datasets)/([^/]+/[^/]+)(?:/revision/.+)?": self.info,
            r"/(.+)\.git/info/lfs/objects/batch": self.lfs_batch,
            "/large-files/(.+)": self.store,
            "/(?:datasets/)?(.+)/resolve/[^/]+/(.+)": self.download,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, path):
                return route(*match.groups())
        return self.reply({"error": "No such route"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def whoami(self):
        self.reply({"name": "ada", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": self.server.role}}})

    def create(self):
        request = json.loads(self.body)
        repo_id = f"{request['organization']}/{request['name']}"
        answer = {"url": f"{self.server.url}/{repo_id}"}
        if repo_id in self.server.repositories:
            return self.reply(answer | {"error": "You already created this model repo"}, 409)
        private = bool(request.get("private")) or request.get("visibility") == "private"
        self.server.repositories[repo_id] = Repository(private)
        return self.reply(answer)

    def info(self, repo_id):
        if (repository := self.server.repositories.get(repo_id)) is None:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        siblings = [{"rfilename": name} for name in repository.files]
        return self.reply({"id": repo_id, "sha": COMMIT, "private": repository.private, "siblings": siblings})

    def tree(self, repo_id):
        files = self.server.repositories[repo_id].files.items()
        self.reply([{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files])

    def preupload(self, repo_id):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def lfs_batch(self, repo_id):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/large-files/{item['oid']}"}}
        self.reply({"objects": objects})

    def store(self, _):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        self.reply({})

    def commit(self, repo_id):
        files = self.server.repositories[repo_id].files
        for line in self.body.splitlines():
            match json.loads(line):
                case {"key": "file", "value": {"path": path, "content": content}}:
                    files[path] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": path, "oid": oid}}:
                    files[path] = self.server.large_files[oid]
                case {"key": "deletedFile", "value": {"path": path}}:
                    del files[path]
        self.reply({"commitUrl": f"{self.server.url}/{repo_id}/commit/{COMMIT}", "commitOid": COMMIT})

    def download(self, repo_id, name):
        content = self.server.repositories.get(repo_id, Repository()).files.get(name)
        if content is None:
            return self.reply({"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(content, headers={"X-Repo-Commit": COMMIT, "ETag": f'"{digest(content)}"'})

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def loopback_hub(folder):
    """Run a Hub, and point this process's client at it, logged in and away from the user's own token and cache."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        # The client reads its environment variables once, on import.
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(folder / "hub-cache"),
            "HF_TOKEN_PATH": str(folder / "no-token"),
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It keeps its first client's address.
        patch.setenv("HF_TOKEN", TOKEN)
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
