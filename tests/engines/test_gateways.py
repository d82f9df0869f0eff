"""What may stand between sgpo and a server: a proxy, a gateway, or silence."""

import json
import socket
import threading
from contextlib import closing, contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from sgpo.tasks.relay import Relay
from sgpo_core.engines.ray.network import LOOPBACK, reaches_other_hosts
from sgpo_core.errors import FirstFailure, InputError, SgpoError
from sgpo_core.rollout import server_client
from sgpo_core.rollout.server_sampler import ServerSampler
from support.network import free_port


@contextmanager
def gateway(root="Org/Model", statuses=()):
    """Lists a model, at first with these statuses, and refuses the development routes."""
    seen, statuses = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(200 if self.path == "/health" else next(statuses, 200))
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": "Org/Model", "root": root, "max_model_len": 9}]}).encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(403)

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}", seen
        finally:
            server.shutdown()


def engine_on(url, folder):
    return closing(
        ServerSampler(server_client.ServerClient(url, 1800, 3, 4, FirstFailure()), str(folder), "Org/Model", None)
    )


def test_closed_routes_mean_a_plain_server_and_no_proxy_is_asked(tmp_path, monkeypatch):
    with gateway() as (url, seen), gateway() as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        with engine_on(url, tmp_path) as engine, pytest.raises(InputError, match="is not set up for training"):
            engine.require_training()
    assert "/v1/models" in seen and not proxied


def test_a_served_name_does_not_hide_another_configuration(tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": name}))
    with (
        gateway(str(tmp_path / "theirs")) as (url, _),
        engine_on(url, tmp_path / "ours") as engine,
        pytest.raises(InputError, match="this stage samples from Org/Model"),
    ):
        engine.use_weights(str(tmp_path / "ours"))


@pytest.mark.parametrize(
    ("statuses", "tries", "refusal"), [([429, 503], 3, None), ([500] * 3, 3, "with 500"), ([503, 404], 2, "with 404")]
)
def test_only_a_fault_that_may_pass_is_tried_again(monkeypatch, statuses, tries, refusal):
    monkeypatch.setattr(server_client, "_LONGEST_PAUSE", 0)
    with (
        gateway(statuses=statuses) as (url, seen),
        closing(server_client.ServerClient(url, 1800, 2, 4, FirstFailure())) as client,
        pytest.raises(SgpoError, match=refusal) if refusal else nullcontext(),
    ):
        assert client.call("/v1/models")["data"]
    assert seen.count("/v1/models") == tries


def test_closing_ends_the_open_requests_and_the_thread():
    with socket.create_server((LOOPBACK, 0)) as frozen:
        before = set(threading.enumerate())
        client = server_client.ServerClient(f"http://{LOOPBACK}:{frozen.getsockname()[1]}", 1800, 3, 1, FirstFailure())
        answers = [client.start(server_client.COMPLETIONS, {}) for _ in range(3)]
        with frozen.accept()[0] as connection:
            connection.settimeout(30)
            client.close()
            while connection.recv(2**16):
                pass
    assert all(answer.done() for answer in answers)
    assert "server" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_a_server_that_is_frozen_from_the_start_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(server_client, "SILENCE_SECONDS", 1)
    with socket.create_server((LOOPBACK, 0)) as frozen, pytest.raises(SgpoError, match="is lost: no sign of life"):
        engine_on(f"http://{LOOPBACK}:{frozen.getsockname()[1]}", tmp_path)


def test_nccl_is_not_sent_through_a_tunnel_or_from_ranks_on_loopback(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert [reaches_other_hosts("192.0.2.1", nodes) for nodes in (1, 2)] == [False, True]
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    assert [reaches_other_hosts(address, 1) for address in (LOOPBACK, "192.0.2.1")] == [False, True]


@pytest.mark.filterwarnings("ignore:Artifact creation outside")
def test_work_goes_on_while_prefect_is_out_of_reach(capsys):
    with temporary_settings({PREFECT_API_URL: f"http://{LOOPBACK}:{free_port()}/api"}), Relay() as relay:
        for step in (1, 2):
            relay.progress("train", step, 2, "a note")
    shown = capsys.readouterr().err
    assert shown.count("The Prefect UI missed this progress") == 1 and "train: 2/2" in shown
