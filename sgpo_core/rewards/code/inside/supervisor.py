"""A sandbox's first process. It starts programs under their limits, and reports what they did.

It is told no expected value, so a program that took it over would have nothing to find.
"""

from __future__ import annotations

import _socket
import builtins
import json
import os
import resource
import select
import signal
import site
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CHANNEL = 3
"""The descriptor on which a program that answers calls reads and writes lines."""
_LONGEST_PAUSE = 0.01
# The limit is on processor time, which a busy machine hardly changes. The clock only ends programs that wait.
_WAITING_FACTOR = 3
_PR_SET_DUMPABLE = 4
_SHOWN_ERRORS = 4096


class Supervisor:
    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
        self._is_init, self._child = os.getpid() == 1, 0
        os.chdir(os.environ.get("TMPDIR", "/tmp"))
        # Opened once, so that nothing a program does to their names can stop us.
        self._streams = [os.open(name, os.O_RDWR | os.O_CREAT) for name in (".stdin", ".stdout", ".stderr")]
        if self._is_init:
            import _ctypes

            # Programs cannot signal a first process that has no handlers, nor trace one that cannot be dumped.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            ctypes: Any = _ctypes
            ctypes.call_function(ctypes.dlsym(ctypes.dlopen(None), "prctl"), (_PR_SET_DUMPABLE, 0))

    def serve(self) -> dict[str, Any]:
        """Returns only in a child, with the Python program that it is to run."""
        try:
            for line in self._requests:
                request = json.loads(line)
                if "start" in request and self._start(request["start"]):
                    return dict(request["start"])
                print(json.dumps(self._wait(request.get("say"))), file=self._replies)
        finally:
            self._end()
        os._exit(0)

    def _start(self, job: dict[str, Any]) -> bool:
        """Returns whether this is the child."""
        self._end()
        # Before the fork, so that the next program here finds them compiled, and their imports done.
        for name, source in job["modules"].items():
            if name != "__main__" and name not in sys.modules:
                _load(name, source)
        for name, text in job["files"].items():
            with open(name, "w", errors="replace") as file:  # noqa: PTH123
                file.write(text)
        for stream, text in zip(self._streams, (job["stdin"], "", ""), strict=True):
            os.ftruncate(stream, 0)
            os.pwrite(stream, text.encode(errors="replace"), 0)
            os.lseek(stream, 0, os.SEEK_SET)
        self._limits, self._waited, self._used_before = job["limits"], 0.0, _processor_seconds()
        self._disk_before = _disk_bytes(self._streams[0])
        self._channel, theirs = _socket.socketpair()
        self._child = os.fork()
        self._alive: list[int] = []
        self._unseen, self._watched = self._child, time.monotonic()
        if self._child:
            theirs.close()
            self._channel.setblocking(False)
            return False
        try:
            self._confine(theirs.detach())
            if job["command"]:
                os.execv("/bin/sh", ["sh", "-c", job["command"]])
        except BaseException:
            os._exit(127)
        return True

    def _confine(self, channel: int) -> None:
        os.setsid()
        # So that we get our turn to enforce the limits.
        os.nice(5)
        self._channel.close()
        self._requests.close()
        self._replies.close()
        for number, descriptor in enumerate([*self._streams, channel]):
            os.dup2(descriptor, number)
        os.closerange(CHANNEL + 1, channel + 1)
        limits = self._limits
        wanted = {
            resource.RLIMIT_CPU: -int(-limits["seconds"] // 1),
            resource.RLIMIT_FSIZE: max(limits["files"], limits["output"] + 1),
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: 256,
        }
        if sys.platform == "linux":
            wanted[resource.RLIMIT_AS] = limits["memory"]
        if limits["own_user"]:
            wanted[resource.RLIMIT_NPROC] = limits["processes"] + 1
        for kind, limit in wanted.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)

    def _wait(self, line: str | None) -> dict[str, Any]:
        """For the answer to this line, or with none for the program's end."""
        unsent, received, pause = memoryview(b"" if line is None else line.encode() + b"\n"), bytearray(), 0.0005
        started = time.monotonic()
        if line is None:
            self._channel.close()
        listening: list[Any] = [] if line is None else [self._channel]
        while True:
            readable, writable, _ = select.select([self._requests, *listening], listening if unsent else [], [], pause)
            if self._requests in readable:
                raise SystemExit("sgpo has gone")
            try:
                unsent = unsent[self._channel.send(unsent) :] if writable else unsent
                received += (more := self._channel.recv(2**20) if readable else b"")
            except ConnectionError:
                more = b""
            if readable and not more:
                listening = []
            now, limit, pause = time.monotonic(), None, min(2 * pause, _LONGEST_PAUSE)
            ended, status = (0, 0) if more else os.waitpid(self._child, os.WNOHANG)
            if ended or len(received) > self._limits["output"] or now - self._watched >= _LONGEST_PAUSE:
                limit, self._watched = self._broken_limit(self._waited + now - started, len(received)), now
            if ended or limit:
                return self._report(os.waitstatus_to_exitcode(status) if ended else -signal.SIGKILL, limit)
            if more.endswith(b"\n"):
                self._waited += now - started
                return {"line": received.decode(errors="replace")}

    def _broken_limit(self, waited: float, received: int) -> str | None:
        limits = self._limits
        printed = sum(os.fstat(stream).st_size for stream in self._streams[1:])
        if waited > _WAITING_FACTOR * limits["seconds"]:
            return "time"
        if max(printed, received) > limits["output"]:
            return "output"
        if limits["own_disk"] and _disk_bytes(self._streams[0]) - self._disk_before - printed > limits["files"]:
            return "files"
        # The kernel does not hold root to its limit on processes.
        if self._is_init and self._processes() > limits["processes"]:
            return "processes"
        return None

    def _processes(self) -> int:
        """With no /proc, a child of our own shows which ids were given out since we last looked."""
        if not (newest := os.fork()):
            os._exit(0)
        self._used_before += sum(os.wait4(newest, 0)[2][:2])
        self._alive, self._unseen = list(filter(_exists, [*self._alive, *range(self._unseen, newest)])), newest
        return len(self._alive)

    def _report(self, status: int, limit: str | None) -> dict[str, Any]:
        self._end()
        seconds = _processor_seconds() - self._used_before
        stdout = os.pread(self._streams[1], min(os.fstat(self._streams[1]).st_size, self._limits["output"]), 0)
        stderr = os.pread(self._streams[2], _SHOWN_ERRORS, max(0, os.fstat(self._streams[2]).st_size - _SHOWN_ERRORS))
        texts = {"stdout": stdout.decode(errors="replace"), "stderr": stderr.decode(errors="replace")}
        is_late = seconds >= self._limits["seconds"] * (0.9 if status == -signal.SIGKILL else 1)
        return {"status": status, "limit": limit or ("time" if is_late else None), "seconds": seconds, **texts}

    def _end(self) -> None:
        """Kills the program and all that it started."""
        if self._child:
            try:  # noqa: SIM105
                # Only the first process of a namespace may say -1, which there means the sandbox's other processes.
                os.kill(-1 if self._is_init else -self._child, signal.SIGKILL)
            except (ProcessLookupError, PermissionError):
                pass
            try:
                while True:
                    os.wait()
            except ChildProcessError:
                self._child = 0


def _exists(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def _processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _disk_bytes(file: int) -> int:
    disk = os.fstatvfs(file)
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize


def _run(job: dict[str, Any]) -> None:
    """As `python main.py` would, without starting Python again."""
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.argv[:], sys.path[:] = ["main.py"], [*sys.path, *job["path"]]
    site.setquit()
    _load("__main__", job["modules"]["__main__"])


def _load(name: str, source: str) -> None:
    module = sys.modules[name] = type(sys)(name)
    module.__dict__["__builtins__"] = builtins
    exec(compile(source, "main.py" if name == "__main__" else name, "exec", dont_inherit=True), module.__dict__)


if __name__ == "__main__":
    _own_module = sys.modules[__name__]
    _run(Supervisor().serve())
