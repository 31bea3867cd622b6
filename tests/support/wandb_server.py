"""Serves as much of W&B's API as the real client needs, on loopback. The answers follow the client's queries."""

import base64
import gzip
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "5ec2e7" + "a1" * 17
COLLEAGUES_KEY = "c011ea" + "b2" * 17
_ENTITIES = {KEY: "ours", COLLEAGUES_KEY: "theirs"}


@dataclass
class StoredRun:
    facts: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def config(self):
        return {name: entry["value"] for name, entry in json.loads(self.facts["config"]).items()}

    def series(self, name="loss"):
        return [(row["_step"], row[name]) for row in self.history if name in row]


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.bodies, self.paths = {}, [], set()
        self.rewinds, self.refuses_steps, self.most_rows = True, False, None
        self.answers = threading.Event()
        self.answers.set()

    @property
    def only_run(self):
        (run,) = self.runs.values()
        return run

    def handle_error(self, request, client_address):
        """Ignore broken connections, since tests kill their clients."""

    def query(self, name, given, entity):
        entity = given.get("entity") or entity
        run = self.runs.get(place := (entity, given.get("project"), given.get("name") or given.get("runName")))
        project = {"id": "1", "name": place[1], "entity": {"id": "1", "name": entity}}
        if name == "RunResumeStatus":
            return {"model": {**project, "bucket": run and _resumed(run, place)}}
        if name == "UpsertBucket":
            place = tuple(given["id"].split("/")) if given.get("id") else place
            project = {"id": "1", "name": place[1], "entity": {"id": "1", "name": place[0]}}
            run = self.runs.setdefault(place, StoredRun())
            run.facts |= {name: value for name, value in given.items() if value is not None}
            return {"upsertBucket": {"bucket": _described(run, place) | {"project": project}}}
        if name == "RewindRun":
            run.history = [row for row in run.history if row["_step"] <= given["metricValue"]]
            run.summary = {name: value for row in run.history for name, value in row.items()}
            return {"rewindRun": {"rewoundRun": _described(run, place) | {"project": project}}}
        if name == "CreateRunFiles":
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": entity, "username": entity, "flags": "{}", "teams": {"edges": []}}}

    def stream(self, place, request):
        run, files = self.runs[place], request.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            # Appended whatever the offset, so that a step that is sent twice shows.
            run.history += map(json.loads, chunk["content"])
            if self.most_rows and len(run.history) > self.most_rows:
                del run.history[self.most_rows :]
                self.answers.clear()
                return
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        run.exit_code = request.get("exitcode", run.exit_code)


def _described(run, place):
    facts = {name: run.facts.get(name) for name in ("displayName", "config", "tags")}
    return {"id": "/".join(place), "name": place[2], "historyLineCount": len(run.history), **facts}


def _resumed(run, place):
    tails = {"historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]), "eventsTail": "[]"}
    counts = {"logLineCount": 0, "eventsLineCount": 0}
    return (
        _described(run, place) | tails | counts | {"summaryMetrics": json.dumps(run.summary), "wandbConfig": '{"t": 1}'}
    )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        server.bodies.append(body)
        server.paths.add(self.path)
        if not server.answers.is_set():
            return server.answers.wait()
        key = base64.b64decode(self.headers.get("Authorization", " ").split(" ")[1]).decode().partition(":")[2]
        if key not in _ENTITIES:
            return self._answer(401, {"errors": [{"message": f"{key} is nobody's key"}]})
        if self.path == "/graphql":
            request = json.loads(body)
            name = re.search(r"(?:query|mutation) +(\w+)", request["query"])[1]
            if name == "RewindRun" and not server.rewinds:
                return self._answer(
                    400, {"errors": [{"message": 'Cannot query field "rewindRun" on type "Mutation".'}]}
                )
            return self._answer(200, {"data": server.query(name, request.get("variables") or {}, _ENTITIES[key])})
        if not self.path.endswith("/file_stream") or server.refuses_steps:
            return self._answer(403, {"error": "forbidden"})
        server.stream(tuple(self.path.split("/")[2:5]), json.loads(body))
        server.answers.wait()
        return self._answer(200, {"exitcode": None, "limits": {}})

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, home):
    """Yield a running server, and hide every other server, key and home directory from the client meanwhile."""
    with WandbServer() as server:
        for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        variables = {"BASE_URL": server.url, "API_KEY": KEY, "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
        for name, value in (variables | {"X_STATS_COREWEAVE_METADATA_BASE_URL": server.url}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.delenv("NETRC", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()
