"""A real vLLM server on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from sgpo_core.engines.ray.network import LOOPBACK
from support.network import free_port
from support.runs import kill_remaining, wait_until

FOR_TRAINING = ("--worker-extension-cls", "sgpo_core.vllm_extension.Worker", "--logprobs-mode", "processed_logprobs")
_ON_A_CPU = (
    *("--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(2**28)),
    *("--no-enable-chunked-prefill", "--distributed-executor-backend", "uni"),
)


@contextmanager
def vllm_server(model, log, *options, port=None):
    """Yields its URL and its processes."""
    port = port or free_port()
    command = [sys.executable, Path(__file__).with_name("serve.py"), "--model", str(model), *_ON_A_CPU]
    command += [*options, "--host", LOOPBACK, "--port", str(port), "--enable-prompt-tokens-details"]
    environment = {
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    environment |= {"VLLM_SERVER_DEV_MODE": str(int(FOR_TRAINING[0] in options)), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = str(int("--enable-lora" in options))
    url = f"http://{LOOPBACK}:{port}"

    def is_up():
        assert server.poll() is None, log.read_text()[-4000:]
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with log.open("w") as output:
        server = psutil.Popen(command, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT)
    processes = [server]
    try:
        wait_until(is_up, "the vLLM server", 600, pause=0.5)
        processes += server.children(recursive=True)
        yield url, processes
    finally:
        with suppress(psutil.NoSuchProcess):
            processes += server.children(recursive=True)
        kill_remaining(processes)
        server.wait()
