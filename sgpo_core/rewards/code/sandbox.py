"""A sandbox, and the programs that run in it one after another."""

import json
import os
import selectors
import socket
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory, TemporaryFile
from typing import Any, Self

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.code import inside, landlock
from sgpo_core.rewards.code.isolation import PACKAGES, REMEDY, isolation

# The supervisor enforces a program's limits. This much later, it has failed itself.
_MOST_SLOWDOWN, _GRACE_SECONDS = 24, 60
_BUILD_LIMITS = {"seconds": 60, "memory": 4 * 2**30, "processes": 64}
_PROBE = """
import contextlib, socket
with contextlib.suppress(OSError), open({path!r}):
    print("files")
with contextlib.suppress(OSError), socket.socket() as client:
    client.connect(("127.0.0.1", {port}))
    print("network")
"""


class SandboxError(SgpoError):
    """The sandbox failed, so nothing is known of the program."""


@dataclass(frozen=True)
class Ended:
    status: int
    limit: str | None
    """The one that it broke: time, output, files, processes, or the clock, which a busy machine can also cause."""
    seconds: float
    """Of processor time."""
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.status == 0 and self.limit is None


@cache
def source_of(name: str) -> str:
    return files(inside).joinpath(f"{name}.py").read_text("utf-8")


def modules_for(main: str, *imported: str) -> dict[str, str]:
    """The program that runs one of our own files in a sandbox."""
    own = {f"{inside.__name__}.{name}": source_of(name) for name in (*imported, main)}
    return own | {"__main__": f"from {inside.__name__}.{main} import main\nmain()"}


class Sandbox:
    """It ends with the thread that made it."""

    def __init__(self, settings: VerifierSettings) -> None:
        own, self._isolation, self._cleanup = settings.sandbox, isolation(settings.sandbox), ExitStack()
        self._limits = {
            "seconds": settings.timeout_seconds,
            "memory": settings.memory_mb * 2**20,
            "processes": own.processes,
            "files": own.file_mb * 2**20,
            "output": own.output_mb * 2**20,
            "own_user": self._isolation.is_bubblewrap,
            "own_disk": self._isolation.is_bubblewrap or bool(self._isolation.landlock_rules),
        }
        self._seconds, self._errors = settings.timeout_seconds, self._cleanup.enter_context(TemporaryFile())  # noqa: SIM115
        self._place: dict[str, Any] = {"path": PACKAGES, "landlock": None}
        try:
            is_on_this_disk = self._isolation.variables and not self._isolation.is_bubblewrap
            self._process = subprocess.Popen(
                [*self._isolation.python, "-s", "-B", "-X", "utf8", "-c", source_of("supervisor")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
                **(self._in_own_folder() if is_on_this_disk else {"env": self._isolation.variables}),
            )
        except OSError as error:
            self._cleanup.close()
            raise SandboxError(f"the sandbox did not start: {error}") from error

    def _in_own_folder(self) -> dict[str, Any]:
        """Makes one for programs to work in, and one with their packages. Returns the options that start there."""
        root = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="sgpo-", ignore_cleanup_errors=True)))
        (work := root / "work").mkdir()
        (packages := root / "packages").mkdir()
        for file in self._isolation.packages:
            (packages / file.name).symlink_to(file)
        self._place["path"] = str(packages)
        options: dict[str, Any] = {"cwd": work, "env": {**(self._isolation.variables or {}), "TMPDIR": str(work)}}
        if self._isolation.landlock_rules:
            ruleset = landlock.ruleset(self._isolation.landlock_rules, work, packages)
            self._cleanup.callback(os.close, ruleset)
            self._place["landlock"] = {"ruleset": ruleset, "filter": landlock.system_call_filter().hex()}
            options["pass_fds"] = [ruleset]
        return options

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The supervisor ends its program, and then itself, once its input closes."""
        with suppress(RecursionError), self._cleanup, suppress(BrokenPipeError), self._process as process:
            assert process.stdin is not None
            with suppress(BrokenPipeError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()

    def run_python(self, program: str, stdin: str = "", prelude: str = "") -> Ended:
        """The prelude runs first, among the program's names."""
        return Ended(**self._ask({"start": self._job({"__main__": program}, stdin=stdin, prelude=prelude)}))

    def run_command(self, command: str, stdin: str = "") -> Ended:
        return Ended(**self._ask({"start": self._job({}, command=command, stdin=stdin)}))

    def build(self, command: str, file: str, source: str) -> Ended:
        """Saves the file, and runs the command under a compiler's limits."""
        job = self._job({}, command=command, files={file: source}, limits=self._limits | _BUILD_LIMITS)
        return Ended(**self._ask({"start": job}))

    def converse(self, modules: Mapping[str, str], line: str, prelude: str = "", **limits: float) -> str | Ended:
        """Starts a Python program that answers lines, and gives it the first."""
        job = self._job(modules, prelude=prelude, limits=self._limits | limits)
        return _heard(self._ask({"start": job, "say": line}))

    def say(self, line: str) -> str | Ended:
        return _heard(self._ask({"say": line}))

    def finish(self) -> Ended:
        """Tells that program that no more lines will come."""
        return Ended(**self._ask({}))

    def _job(self, modules: Mapping[str, str], **own: Any) -> dict[str, Any]:
        job: dict[str, Any] = {"command": None, "stdin": "", "prelude": "", "files": {}, "limits": self._limits} | own
        self._seconds = job["limits"]["seconds"]
        return job | self._place | {"modules": modules}

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with suppress(BrokenPipeError):
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(replies, selectors.EVENT_READ)
            if not selector.select(_MOST_SLOWDOWN * self._seconds + _GRACE_SECONDS):
                raise SandboxError("the sandbox stopped answering")
        try:
            return dict(json.loads(replies.readline()))
        except ValueError:
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"the sandbox failed: {said or 'it ended without a word'}") from None


def _heard(reply: dict[str, Any]) -> str | Ended:
    return str(reply["line"]) if "line" in reply else Ended(**reply)


def require_sandbox(settings: VerifierSettings) -> str:
    """Runs a program that looks for a file and a server of our own making. Returns what isolates it."""
    with NamedTemporaryFile(prefix="sgpo-") as marker, socket.create_server(("127.0.0.1", 0)) as server:
        probe = _PROBE.format(path=str(Path(marker.name).resolve()), port=server.getsockname()[1])
        try:
            with Sandbox(settings.model_copy(update={"timeout_seconds": 20})) as sandbox:
                ended = sandbox.run_python(probe)
        except SandboxError as error:
            raise InputError(f"Programs need a sandbox, and {str(error).rstrip('.')}. {REMEDY}") from None
    if not ended.ok:
        raise InputError(f"A trial program failed in the sandbox: {ended.limit or ended.stderr.strip()[-300:]}")
    if (reached := ended.stdout.split()) and settings.sandbox.isolate:
        raise InputError(f"The sandbox lets programs reach this machine's {' and '.join(reached)}. {REMEDY}")
    return isolation(settings.sandbox).described
