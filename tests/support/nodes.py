"""Two nodes, each in a network namespace of its own, which nothing outside can reach."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from support.runs import kill_remaining, wait_until

ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Nodes:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        # A user namespace lets anyone make the others.
        first = self._hold("unshare", "--user", "--map-root-user", "--net")
        self._holders = [
            first,
            self._hold("nsenter", "--user", "--preserve-credentials", "-t", first.pid, "unshare", "--net"),
        ]
        stack.callback(lambda: kill_remaining([*self.processes(0), *self.processes(1)]))
        self.ip(0, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", self._holders[1].pid)
        for node, address in enumerate(ADDRESSES):
            self.ip(node, "address", "add", f"{address}/24", "dev", "wire")
            self.ip(node, "link", "set", "wire", "up")
            self.ip(node, "link", "set", "lo", "up")

    def ip(self, node, *words):
        subprocess.run([*self._enter(node), "ip", *map(str, words)], check=True)

    def start(self, node, name, *command, **environment):
        """Its output goes by this name."""
        out, err = (self._stack.enter_context((self._folder / f"{name}.{s}").open("w")) for s in ("out", "err"))
        environment = os.environ | {"RES_OPTIONS": "timeout:1 attempts:1"} | environment
        return self._start([*self._enter(node), *command], stdout=out, stderr=err, env=environment)

    def output(self, name, stream="err"):
        return (self._folder / f"{name}.{stream}").read_text()

    def processes(self, node):
        """Also those whose parents have ended."""
        own = namespace_of(self._holders[node])
        return [each for each in psutil.process_iter() if namespace_of(each) == own and each != self._holders[node]]

    def _enter(self, node):
        return ["nsenter", "--user", "--net", "--preserve-credentials", "-t", str(self._holders[node].pid)]

    def _hold(self, *command):
        holder = self._start([*command, "sleep", "3600"])
        wait_until(lambda: holder.poll() is not None or holder.name() == "sleep", "a namespace")
        assert holder.poll() is None, "these tests need user and network namespaces"
        return holder

    def _start(self, command, **options):
        process = psutil.Popen(list(map(str, command)), **options)

        def end():
            kill_remaining([process])
            process.wait()

        self._stack.callback(end)
        return process


def namespace_of(process):
    with suppress(OSError):
        return Path(f"/proc/{process.pid}/ns/net").readlink()


def arguments_for(recipe, store, settings):
    return ["run", recipe, "--store", store, "--json", *(f"--set={setting}" for setting in settings)]
