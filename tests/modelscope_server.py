"""Enough of ModelScope, on loopback, for its real client to list, download and upload."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import hub_server
from hub_server import DROP, Hub, Repository
from runs import Process

TOKEN = "ms-loopback-test-token"
HALF = "send half of a file, once"


class Handler(hub_server.Handler):
    def handle_any(self):
        address = urlsplit(self.path)
        self.query, self.body = (
            dict(parse_qsl(address.query)),
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        self.server.requests.append((self.command, self.path))
        self.fault = next((fault for part, fault in self.server.faults.items() if part in self.path), None)
        if self.fault == DROP:
            return None
        if isinstance(self.fault, int):
            return self.refuse(self.fault, "Apply for access first")
        if self.command != "GET" and TOKEN not in str(self.headers):
            return self.refuse(401, "Log in")
        routes = {
            "/openapi/v1/users/me": self.whoami,
            "/openapi/v1/models/([^/]+/[^/]+)": self.info,
            "/api/v1/models": self.create,
            "/api/v1/models/([^/]+/[^/]+)": self.info,
            "/api/v1/(?:models|datasets)/(.+)/repo/(?:files|tree)": self.tree,
            "/api/v1/(?:models|datasets)/(.+)/repo": self.download,
            "/api/v1/repos/models/(.+)/info/lfs/objects/batch": self.lfs_batch,
            "/api/v1/repos/models/(.+)/commit/master": self.commit,
            "/large-files/(.+)": self.store,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, address.path):
                if "models" in pattern and match.groups() and match[1] not in self.server.repositories:
                    return self.refuse(404, "No such repository")
                return route(*match.groups())
        return self.refuse(404, "No such route")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_any

    def answer(self, data):
        self.reply(
            {"Code": 200, "Success": True, "Data": data}
            if self.path.startswith("/api")
            else {"success": True, "data": data}
        )

    def refuse(self, status, message):
        self.reply({"Code": status, "Success": False, "Message": message}, status)

    def whoami(self):
        return self.answer({"username": "ada"}) if TOKEN in str(self.headers) else self.refuse(401, "Log in")

    def info(self, repo_id):
        self.answer({"id": repo_id, "private": self.server.repositories[repo_id].private})

    def create(self):
        request = json.loads(self.body)
        if (repo_id := f"{request['Path']}/{request['Name']}") in self.server.repositories:
            return self.refuse(409, "The model already exists")
        self.server.repositories[repo_id], self.server.created = Repository(request["Visibility"] == 1), request
        return self.answer({})

    def tree(self, repo_id):
        files = [
            {
                "Path": name,
                "Name": name.rpartition("/")[2],
                "Type": "blob",
                "Size": len(data),
                "Sha256": hashlib.sha256(data).hexdigest(),
            }
            for name, data in self.server.repositories[repo_id].files.items()
        ]
        size = int(self.query.get("PageSize", len(files)))
        first = size * (int(self.query.get("PageNumber", 1)) - 1)
        self.answer({"Files": files[first : first + size]})

    def download(self, repo_id):
        content = self.server.repositories[repo_id].files[self.query["FilePath"]]
        if self.fault == HALF:
            self.server.faults.clear()
            return self.reply(content[: len(content) // 2], headers={"Content-Length": len(content)})
        if start := int(re.search(r"\d+", self.headers.get("Range", "0"))[0]):
            return self.reply(
                content[start:], 206, {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
            )
        return self.reply(content)

    def lfs_batch(self, repo_id):
        objects = json.loads(self.body)["objects"]
        self.answer(
            {
                "objects": [
                    each | {"actions": {"upload": {"href": f"{self.server.url}/large-files/a"}}} for each in objects
                ]
            }
        )

    def commit(self, repo_id):
        files = self.server.repositories[repo_id].files
        for action in json.loads(self.body)["actions"]:
            if action["action"] == "delete":
                del files[action["path"]]
            else:
                is_large = action["type"] == "lfs"
                files[action["path"]] = (
                    self.server.large_files[action["sha256"]] if is_large else base64.b64decode(action["content"])
                )
        self.answer({})


class ModelScope(Hub):
    def run(self, *words, code=0, token=TOKEN):
        """In a process of its own, since the client reads its settings once."""
        return Process(words, self.environment(token)).wait(code, seconds=600).err

    def environment(self, token=TOKEN):
        quick = [
            "API_MAX_RETRIES",
            "REPO_TREE_PAGE_MAX_ATTEMPTS",
            "UPLOAD_COMMIT_MAX_ATTEMPTS",
            "UPLOAD_BLOB_MAX_ATTEMPTS",
        ]
        settings = dict.fromkeys(quick, "1") | {
            "ENDPOINT": self.url,
            "API_TOKEN": token,
            "CACHE": str(self.folder / "modelscope-cache"),
            "HOME": str(self.folder / "modelscope-home"),
            "DOWNLOAD_INTRA_CLOUD": "false",  # Or the client looks for a nearer server elsewhere.
            "DOWNLOAD_RETRY_MAX_DELAY_SECONDS": "1",
            "UPLOAD_RECOVERY_ENABLED": "false",
        }
        return {f"MODELSCOPE_{name}": value for name, value in settings.items()}


@contextmanager
def loopback_modelscope(folder):
    with ModelScope() as server:
        server.RequestHandlerClass, server.folder = Handler, folder
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
