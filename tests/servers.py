"""Just enough of the Hugging Face Hub and of wandb's server for their real clients, on loopback."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(answer):
    """Serve `answer(method, path, headers, body) -> (status, headers, bytes or JSON)`; yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = answer(self.command, unquote(urlsplit(self.path).path), self.headers, body)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {
                "Content-Length": len(content),
                "Content-Type": "application/json",
                **headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    """Private repositories that one token may read and write."""

    token, commit = "hf_" + "t" * 34, "c" * 40

    def __init__(self):
        self.files, self.created, self.fetched = {}, [], []

    def __call__(self, method, path, headers, body):
        if headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {}, {"error": "Invalid credentials"}
        steps, address = path.strip("/").split("/"), f"http://{headers['Host']}"
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            self.created.append(asked := json.loads(body))
            self.files.setdefault(name := f"{asked['organization']}/{asked['name']}", {})
            return 200, {}, {"url": f"{address}/{name}"}
        owner, name, action, *rest = steps[2 * (steps[0] == "api") :] + [""]
        if (files := self.files.get(repository := f"{owner}/{name}")) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {}, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        if action == "commit":
            sent = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            files |= {file["path"]: base64.b64decode(file["content"]) for file in sent}
            return 200, {}, {"commitUrl": f"{address}/{repository}/commit/{self.commit}", "commitOid": self.commit}
        digests = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "tree":
            return 200, {}, [{"type": "file", "path": f, "size": len(files[f]), "oid": digests[f]} for f in files]
        if action != "resolve":
            return 200, {}, {"id": repository, "sha": self.commit, "siblings": [{"rfilename": f} for f in files]}
        if (file := "/".join(rest[1:-1])) not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, {}
        self.fetched += [f"{repository}/{file}"] * (method == "GET")
        return 200, {"ETag": f'"{digests[file]}"', "X-Repo-Commit": self.commit}, files[file]


class WandbSweep:
    """One sweep, which hands an agent its `trials`, one at a time."""

    def __init__(self, command, trials):
        self.config, self.waiting = json.dumps({"command": command}), list(trials.items())

    def __call__(self, method, path, headers, body):
        asked = json.loads(body or "{}")
        query, commands = asked.get("query", ""), []
        if "agentHeartbeat" in query:
            if self.waiting and not json.loads(asked["variables"]["runState"]):
                name, values = self.waiting.pop(0)
                arguments = {key: {"value": value} for key, value in values.items()}
                commands = [{"type": "run", "run_id": name, "program": "", "args": arguments}]
            data = {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        elif "createAgent" in query:
            data = {"createAgent": {"agent": {"id": "agent"}}}
        elif "sweep(" in query:
            data = {"project": {"sweep": {"config": self.config, "state": "RUNNING", "runs": {"edges": []}}}}
        else:
            data = {"viewer": {"id": "me", "entity": "me", "username": "me", "teams": {"edges": []}}}
        return 200, {}, {"data": data}
