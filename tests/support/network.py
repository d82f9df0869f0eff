"""Keeps the tests, and the Ray that they start, in a network namespace that has nothing but loopback."""

import os
import socket
import subprocess
import sys
from shutil import which

import psutil

from sgpo_core.engines.ray.network import LOOPBACK

LOOPBACKS = {LOOPBACK, "::1", f"::ffff:{LOOPBACK}"}


def is_isolated():
    return {name for name, card in psutil.net_if_stats().items() if card.isup} == {"lo"}


def isolate():
    """Starts this command again within a namespace, where the system allows one."""
    if sys.platform != "linux" or is_isolated() or not (which("unshare") and which("ip")):
        return
    enter = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*enter, "true"], capture_output=True).returncode == 0:
        os.execvp("unshare", [*enter, *sys.orig_argv])


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
