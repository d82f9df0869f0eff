"""Downloads, against a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.runs import made, sgpo, sgpo_json

COMMIT, TOKEN = "a" * 40, "hf_" + "s3cret" * 6


@pytest.fixture
def hub(recipe):
    files = {path.name: path.read_bytes() for path in recipe.with_name("model").iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            server.requests.append(path)
            status, name = 200, path.rpartition("/")[2]
            entries = [
                {"type": "file", "path": n, "rfilename": n, "size": len(b), "oid": "0"} for n, b in files.items()
            ]
            if server.faults:
                status, body, server.faults = 503, b"", server.faults - 1
            elif "us/tiny" not in path:
                status, body = 404, b""
            elif "/tree/" in path:
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "us/tiny", "sha": COMMIT, "siblings": entries}).encode()
            else:
                body = files[name]
            self.send_response(status)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for header, value in headers.items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults = [], 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_faults_are_retried_bad_names_are_not_and_a_cached_run_needs_no_hub(hub, recipe, tmp_path, prefect_api):
    env = prefect_api | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
    env |= {"HF_TOKEN": TOKEN}
    arguments = ["run", recipe, "--store", tmp_path / "store", "--set", "train.max_steps=1", "--set"]
    assert "us/other" in sgpo(*arguments, "model=us/other", status=2, env=env).stderr
    assert sum("us/other" in path for path in hub.requests) == 1

    hub.faults = 1
    done = sgpo(*arguments, "model=us/tiny", env=env)
    assert "Trying again" in done.stderr
    assert TOKEN not in done.stdout + done.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file())

    hub.faults, hub.requests = 10**6, []
    assert made(sgpo_json(*arguments, "model=us/tiny", env=env)) == set()
    assert hub.requests == []
