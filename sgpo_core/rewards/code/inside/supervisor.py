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
# A program that gets a twentieth of a core reaches its limit on processor time before the clock ends it.
_STARVING_FACTOR = 20
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 22, 36, 38
_SECCOMP_FILTER, _LANDLOCK_RESTRICT_SELF, _CAPABILITIES_VERSION = 2, 446, 0x20080522
# Enough for Python to recurse 50,000 deep through a cache. Linux leaves 128 MiB free below the stack.
_STACK_BYTES = 120 * 2**20
_SHOWN_ERRORS = 4096


class Supervisor:
    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
        self._is_init, self._child = os.getpid() == 1, 0
        # Nothing that a program writes may be imported here.
        sys.path[:] = filter(None, sys.path)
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
        self._landlock = job["landlock"]
        sys.path += [] if job["path"] in sys.path else [job["path"]]
        # Before the fork, so that the next program here finds them compiled, and their imports done.
        for name, source in job["modules"].items():
            if name != "__main__" and name not in sys.modules:
                _load(name, source)
        if job["prelude"] and "prelude" not in sys.modules:
            _load("prelude", job["prelude"])
        if self._landlock:
            # What a program leaves behind becomes our child, so that we can count it and wait for it.
            _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            for path, _ in _entries() if job["command"] else ():
                os.chmod(path, 0o700)  # noqa: PTH101
        for name, text in job["files"].items():
            with open(name, "w", errors="replace") as file:  # noqa: PTH123
                file.write(text)
        for stream, text in zip(self._streams, (job["stdin"], "", ""), strict=True):
            os.ftruncate(stream, 0)
            os.pwrite(stream, text.encode(errors="replace"), 0)
            os.lseek(stream, 0, os.SEEK_SET)
        self._limits, self._waited, self._used_before = job["limits"], 0.0, _processor_seconds()
        self._disk_before = self._disk_bytes()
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
        except BaseException as error:
            os.write(2, repr(error).encode())
            os._exit(127)
        return True

    def _confine(self, channel: int) -> None:
        os.setsid()
        # So that we get our turn to enforce the limits.
        os.nice(5)
        if self._landlock:
            _restrict(self._landlock["ruleset"], bytes.fromhex(self._landlock["filter"]))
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
            wanted[resource.RLIMIT_STACK] = min(_STACK_BYTES, limits["memory"] // 8)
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
        if max(printed, received) > limits["output"]:
            return "output"
        if limits["own_disk"] and self._disk_bytes() - self._disk_before - printed > limits["files"]:
            return "files"
        # The kernel does not hold root to its limit on processes.
        if (self._is_init or self._landlock) and self._processes() > limits["processes"]:
            return "processes"
        allowed = _WAITING_FACTOR * limits["seconds"] + _STARVING_FACTOR * min(self._used_so_far(), limits["seconds"])
        return "clock" if waited > allowed else None

    def _used_so_far(self) -> float:
        try:
            # This is how Linux numbers the clock of another process.
            return time.clock_gettime(~self._child << 3 | 2)
        except OSError:
            return 0.0

    def _processes(self) -> int:
        """With no /proc, a child of our own shows which ids were given out since we last looked."""
        if not (newest := os.fork()):
            os._exit(0)
        self._used_before += sum(os.wait4(newest, 0)[2][:2])
        self._alive = list(filter(self._is_programs, [*self._alive, *range(self._unseen, newest)]))
        self._unseen = newest
        return len(self._alive)

    def _is_programs(self, process: int) -> bool:
        try:
            return os.getpgid(process) == self._child or self._is_init
        except (ProcessLookupError, PermissionError):
            return False

    def _disk_bytes(self) -> int:
        if self._landlock:
            return sum(size for _, size in _entries())
        disk = os.fstatvfs(self._streams[0])
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def _report(self, status: int, limit: str | None) -> dict[str, Any]:
        self._end()
        seconds = _processor_seconds() - self._used_before
        stdout = os.pread(self._streams[1], min(os.fstat(self._streams[1]).st_size, self._limits["output"]), 0)
        stderr = os.pread(self._streams[2], _SHOWN_ERRORS, max(0, os.fstat(self._streams[2]).st_size - _SHOWN_ERRORS))
        texts = {"stdout": stdout.decode(errors="replace"), "stderr": stderr.decode(errors="replace")}
        is_late = seconds >= self._limits["seconds"] * (0.9 if status == -signal.SIGKILL else 1)
        limit = "time" if is_late and limit in (None, "clock") else limit
        return {"status": status, "limit": limit, "seconds": seconds, **texts}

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


def _restrict(ruleset: int, system_calls: bytes) -> None:
    """For good, and for all that this process starts. Root keeps its id, but none of its powers."""
    import ctypes
    import struct

    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    program = ctypes.create_string_buffer(system_calls)
    described = struct.pack("HP", len(system_calls) // 8, ctypes.addressof(program))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_FILTER, described)


def _call(function: str, *arguments: int | bytes) -> None:
    import ctypes

    words = [ctypes.c_long(own) if isinstance(own, int) else own for own in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*words):
        raise OSError(ctypes.get_errno(), f"{function} failed")


def _entries() -> list[tuple[str, int]]:
    """All in the working folder, with their sizes. A folder that cannot be listed may hide any amount."""
    found, folders = [], ["."]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    found.append((entry.path, max(entry.stat().st_size, 512)))
                    folders += [entry.path] * entry.is_dir()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            found.append((".", 2**60))
    return found


def _processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _run(job: dict[str, Any]) -> None:
    """As `python main.py` would, without starting Python again."""
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.argv[:], sys.path[:] = ["main.py"], ["", *sys.path]
    site.setquit()
    _load("__main__", job["prelude"], job["modules"]["__main__"])


def _load(name: str, *sources: str) -> None:
    module = sys.modules[name] = type(sys)(name)
    module.__dict__["__builtins__"] = builtins
    for source in sources:
        exec(compile(source, "main.py" if name == "__main__" else name, "exec", dont_inherit=True), module.__dict__)


if __name__ == "__main__":
    _own_module = sys.modules[__name__]
    _run(Supervisor().serve())
