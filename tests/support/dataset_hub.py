"""A stand-in for the Hugging Face Hub on loopback, which serves one dataset repository to the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY, _COMMIT = "someone/quiz", "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        entries = [{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()]
        api, name = f"/api/datasets/{REPOSITORY}", path.rpartition("/")[2]
        if path.startswith(f"/datasets/{REPOSITORY}/resolve/") and name in files:
            self._send(200, files[name], {"ETag": f'"{_oid(files[name])}"'})
        elif path == api or path.startswith(f"{api}/revision/"):
            siblings = [{"rfilename": name} for name in files]
            self._send(200, json.dumps({"id": REPOSITORY, "sha": _COMMIT, "siblings": siblings}).encode())
        elif path in (f"{api}/tree/{_COMMIT}", f"{api}/tree/main") or path.startswith(f"{api}/paths-info/"):
            asked = unquote(self.rfile.read(int(self.headers.get("Content-Length") or 0)).decode())
            self._send(200, json.dumps([each for each in entries if not asked or each["path"] in asked]).encode())
        else:
            code = "EntryNotFound" if REPOSITORY in path else "RepoNotFound"
            self._send(404, b"{}", {"X-Error-Code": code})

    do_HEAD = do_POST = do_GET

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": _COMMIT, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def dataset_hub(files, monkeypatch):
    """Serve these files. The stand-in is also the proxy, so that no request can reach another host."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, address = files, f"http://127.0.0.1:{server.server_port}"
        for name in ("HF_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, address)
        for name in ("HF_HUB_OFFLINE", "no_proxy", "NO_PROXY", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
