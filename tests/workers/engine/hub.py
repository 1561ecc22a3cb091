"""A small stand-in for the Hugging Face hub, which its real client can download from."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
GATED = "someone/gated"


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = repositories
        self.fetched = []
        self.calls = 0
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.calls += 1
        path = self.path.partition("?")[0].removeprefix("/api/models").strip("/")
        owner, name, action, *rest = [*path.split("/"), "", ""]
        files = self.server.repositories.get(f"{owner}/{name}")
        if files is None:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if not action:
            return self.reply(200, json.dumps({"id": path, "sha": COMMIT}).encode(), {})
        if action == "tree":
            entry = {"type": "file", "oid": COMMIT}
            listing = [entry | {"path": path, "size": len(data)} for path, data in files.items()]
            return self.reply(200, json.dumps(listing).encode(), {})
        if f"{owner}/{name}" == GATED:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        self.server.fetched.append(rest[1])
        data = files[rest[1]]
        return self.reply(
            200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        )

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
