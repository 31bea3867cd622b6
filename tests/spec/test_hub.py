"""A model's file counts as absent only if it does not exist. The real client talks to a Hub on the loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from staffel.data.model_files import model_file
from staffel.errors import InputError

NAME, COMMIT = "lab/model", "c" * 40
FILES = {"config.json": b"{}", "tokenizer_config.json": b"[]", ".gitattributes": b"*"}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.refusal or self._answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, path):
        if "/tree/" in path:
            files = [{"type": "file", "path": name, "size": len(it), "oid": it.hex()} for name, it in FILES.items()]
            return 200, {}, json.dumps(files).encode()
        if path.startswith("/api/"):
            return 200, {}, json.dumps({"id": NAME, "sha": COMMIT}).encode()
        if content := FILES.get(path.rpartition("/")[2]):
            return 200, {"X-Repo-Commit": COMMIT, "ETag": content.hex()}, content
        return 404, {} if self.server.is_mirror else {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}, b""

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Hub)
    server.refusal, server.is_mirror = None, False
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_file_that_the_hub_lacks_is_absent_and_stays_so_offline(hub, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert model_file(NAME, "config.json").read_bytes() == b"{}"
        assert model_file(NAME, "chat_template.jinja") is None
    with pytest.raises(InputError, match=r"tokenizer_config\.json.*HF_HUB_OFFLINE.*hf download lab/model"):
        model_file(NAME, "tokenizer_config.json")


@pytest.mark.parametrize("has_listing", [False, True])
def test_a_whole_download_serves_an_offline_node(hub, monkeypatch, tmp_path, has_listing):
    huggingface_hub.snapshot_download(NAME)
    if not has_listing:  # Older clients keep none.
        from huggingface_hub import _tree_cache

        _tree_cache._IN_MEMORY_TREE_CACHE.clear()
        next(tmp_path.glob("cache/*/trees/*")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert model_file(NAME, "tokenizer_config.json").read_bytes() == b"[]"
    assert model_file(NAME, "chat_template.jinja") is None


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "gated.*HF_TOKEN"),
        (404, "RepoNotFound", "no such model.*HF_TOKEN"),
        (403, "", "403.*HF_TOKEN"),
        (429, "", "rate limit"),
        (503, "", "503"),
    ],
)
def test_a_refusal_by_the_hub_is_an_error_with_its_cause(hub, status, code, cause):
    assert model_file(NAME, "config.json")
    hub.refusal = status, {"X-Error-Code": code}, b""
    with pytest.raises(InputError, match=rf"tokenizer_config\.json.*{cause}"):
        model_file(NAME, "tokenizer_config.json")


def test_a_hub_out_of_reach_is_an_error_and_cached_files_still_serve(hub):
    assert model_file(NAME, "config.json")
    hub.shutdown()
    hub.server_close()
    assert model_file(NAME, "config.json")
    with pytest.raises(InputError, match=r"Connection refused.*hf download"):
        model_file(NAME, "tokenizer_config.json")


def test_a_cache_that_cannot_be_written_is_an_error(hub, tmp_path):
    (tmp_path / "cache").write_text("")
    with pytest.raises(InputError, match=r"Not a directory.*HF_HOME"):
        model_file(NAME, "config.json")


def test_a_link_to_nothing_is_not_an_absent_file(tmp_path):
    """A snapshot that was copied out of the cache without its blobs has such links."""
    (tmp_path / "tokenizer_config.json").symlink_to("../../blobs/0123")
    assert model_file(str(tmp_path), "chat_template.jinja") is None
    with pytest.raises(InputError, match=r"tokenizer_config\.json is a link to \.\./\.\./blobs/0123"):
        model_file(str(tmp_path), "tokenizer_config.json")
