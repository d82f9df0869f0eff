"""What a sandbox keeps from a program. The programs are harmless, and aim only at what each test made."""

import shlex
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from sgpo_core.commands.doctor import examine
from sgpo_core.config.load import load_settings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import InputError
from sgpo_core.rewards.code import landlock
from sgpo_core.rewards.code.isolation import isolation
from sgpo_core.rewards.code.sandbox import Sandbox, require_sandbox
from sgpo_core.rewards.grade import Verdict
from support.programs import C, graded, needs_sandbox
from support.runs import alive, run, session, wait_until

pytestmark = needs_sandbox
SMALL = {"timeout_seconds": 1, "memory_mb": 128, "sandbox": {"processes": 4, "file_mb": 2, "output_mb": 1}}
PRINTS_ONE = {"tests": [{"input": "", "output": "1"}]}


REFUSES = "#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2; exit 1"


@pytest.fixture
def bubblewrap_is(tmp_path, monkeypatch):
    """Puts a script in its place, or with None nothing."""

    def replace(script):
        (folder := tmp_path / "bin").mkdir()
        if script:
            (folder / "bwrap").write_text(script)
            (folder / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
        isolation.cache_clear()

    yield replace
    isolation.cache_clear()


@pytest.fixture
def in_docker(bubblewrap_is):
    if why := landlock.why_unavailable():
        pytest.skip(f"needs Landlock: {why}")
    bubblewrap_is(REFUSES)


@pytest.fixture(params=["bubblewrap", "landlock"])
def either_route(request):
    if request.param == "landlock":
        request.getfixturevalue("in_docker")


def ran(program, **settings):
    with Sandbox(VerifierSettings(**settings)) as sandbox:
        return sandbox.run_python(program)


def test_a_program_sees_no_file_variable_or_server_of_ours(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("ours")
    monkeypatch.setenv("SGPO_SECRET", "ours")
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"""
import os, socket
print(os.path.exists({str(secret)!r}), os.path.exists({__file__!r}), "SGPO_SECRET" in os.environ)
print(socket.socket().connect_ex({server.getsockname()}) == 0)
"""
        assert ran(program).stdout.split() == ["False"] * 4
        assert ran(program, sandbox={"isolate": False}).stdout.split() == ["True", "True", "False", "True"]
    shown = ran(f"print(open({str(secret)!r}).read())\nopen({str(secret)!r}, 'w')", sandbox={"folders": str(tmp_path)})
    assert shown.stdout == "ours\n" and "Read-only" in shown.stderr and secret.read_text() == "ours"


def test_where_bubblewrap_cannot_start_landlock_isolates_and_says_so(in_docker, tmp_path, monkeypatch):
    assert "Landlock and seccomp, since bubblewrap cannot start (bwrap: No perm" in require_sandbox(VerifierSettings())
    (shown := tmp_path / "shown").mkdir()
    for file in (secret := tmp_path / "secret", readable := shown / "readable"):
        file.write_text("ours")
    monkeypatch.setenv("SGPO_SECRET", "ours")
    before = [file.stat()[:] for file in (secret, readable)]
    with socket.create_server(("127.0.0.1", 0)) as server, subprocess.Popen(["/bin/cat"], stdin=-1) as other:
        attempts = [
            *(f"open({str(secret)!r})", f"os.listdir({str(tmp_path)!r})", f"open({str(tmp_path / 'new')!r}, 'w')"),
            *(f"os.link({str(secret)!r}, 'a')", f"os.symlink({str(secret)!r}, 'b')", f"os.remove({str(secret)!r})"),
            *(f"os.truncate({str(readable)!r}, 0)", f"os.open({str(readable)!r}, os.O_TRUNC)"),
            *(f"open({str(readable)!r}, 'a')", f"os.utime({str(secret)!r}, (0, 0))", "os.environ['SGPO_SECRET']"),
            *(f"socket.socket().connect({server.getsockname()})", "socket.socketpair(type=socket.SOCK_DGRAM)"),
            *(f"os.kill({other.pid}, 0)", f"open('/proc/{other.pid}/environ')", "os.setpgid(0, 0)"),
            *(f"resource.prlimit({other.pid}, resource.RLIMIT_CORE)", f"fcntl.fcntl(0, fcntl.F_SETOWN, {other.pid})"),
        ]
        allowed = [f"os.stat({str(readable)!r}).st_size", "open('own', 'w')", "asyncio.run(asyncio.sleep(0))"]
        program = f"""
import asyncio, fcntl, os, resource, socket
os.chmod({str(secret)!r}, 0o777)
for attempt in {attempts + allowed!r}:
    try:
        eval(attempt)
        print(attempt)
    except (OSError, KeyError):
        pass
"""
        assert ran(program, sandbox={"folders": str(shown)}).stdout.splitlines() == allowed
    assert [file.stat()[:] for file in (secret, readable)] == before


def test_under_landlock_every_kind_of_program_is_graded(in_docker):
    threaded = "import numpy, threading\nthreading.Thread(target=print, args=[numpy.ones(1, int)[0]]).start()"
    assert graded(threaded + "\nopen('/dev/stdin').read()", PRINTS_ONE).reward == 1
    assert graded('#include <stdio.h>\nint main() { puts("1"); }', PRINTS_ONE, True, code=C).reward == 1
    assert graded(
        "def f(): print(1)", {"test": "def test_f(capsys):\n    f()\n    assert capsys.readouterr().out"}
    ).reward


def test_only_the_named_packages_can_be_imported(either_route):
    assert "No module named 'pytest'" in ran("import numpy, pytest").stderr
    assert not ran("import site; site.main(); from pip import __version__").ok
    assert ran("import xxhash", sandbox={"packages": "xxhash"}).ok


FORKS = "import os, time\nfor _ in range({}):\n    if not os.fork():\n        break\ntime.sleep(0.3)"
WRITES = "for n in range({}):\n    with open(str(n), 'wb') as file:\n        file.write(bytes(2**19))"


@pytest.mark.parametrize(
    ("within", "beyond"),
    [
        ("sum(range(10**5))", "sum(range(10**10))"),
        ("import time; time.sleep(0.1)", "import time; time.sleep(60)"),
        ("bytearray(2**24)", "bytearray(2**28)"),
        (FORKS.format(2), FORKS.format(12)),
        (WRITES.format(2), WRITES.format(8)),
        (WRITES.format(1), "file = open('a', 'wb'); file.write(bytes(2**22)); file.close()"),
        ("print('a' * 2**19)", "print('a' * 2**20)"),
    ],
)
def test_each_limit_holds_and_leaves_the_sandbox_usable(within, beyond, either_route):
    with Sandbox(VerifierSettings(**SMALL)) as sandbox:
        assert [sandbox.run_python(program).ok for program in (within, beyond, "pass")] == [True, False, True]


@pytest.mark.parametrize("body", ["sum(range(10**10))", "return 'a' * 2**21", "return bytearray(2**28)"])
def test_a_function_beyond_a_limit_is_wrong_and_no_failure_of_grading(body):
    assert graded(f"def f():\n    {body}\n    return 1", {"test": "assert f()"}, **SMALL).verdict is Verdict.WRONG


def test_a_program_cannot_turn_its_failure_into_an_error(either_route):
    program = (
        "import os\nfor number in (2, 9, 19):\n    os.kill(os.getppid(), number)\nos.remove('.stdin')\nos.chmod('.', 0)"
    )
    grade = graded(program, {"tests": PRINTS_ONE["tests"] * 2}, code={"score": "share"})
    assert grade.verdict is Verdict.WRONG


def sandboxes(process):
    return [child for child in process.children(recursive=True) if child.name() == "bwrap"]


def test_a_sandbox_that_is_killed_gives_an_error():
    def kill():
        def running():
            """Only once its program has started does a sandbox end with its parent."""
            return [
                own for own in sandboxes(psutil.Process()) if own not in earlier and own.children(recursive=True)[1:]
            ]

        for own in wait_until(running, "a sandbox"):
            own.kill()

    isolation(VerifierSettings().sandbox)
    earlier = sandboxes(psutil.Process())
    (killer := threading.Thread(target=kill)).start()
    grade = graded("import time; time.sleep(9); print(1)", PRINTS_ONE)
    killer.join()
    assert grade.verdict is Verdict.ERROR and "the sandbox failed" in grade.error


@pytest.mark.parametrize("isolate", [True, False])
def test_no_program_outlives_a_killed_run(isolate, either_route):
    script = f"""
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.code.sandbox import Sandbox
Sandbox(VerifierSettings(timeout_seconds=99, sandbox={{"isolate": {isolate}}})).run_command("sleep 200 & sleep 200")
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        below = psutil.Process(process.pid).children
        wait_until(lambda: [own.name() for own in alive(below(recursive=True))].count("sleep") == 2, "the program")
        started = below(recursive=True)
        process.kill()
    wait_until(lambda: not alive(started), "its end", 30)


def test_a_command_of_the_users_stands_in_for_bubblewrap_if_it_isolates():
    own = shlex.join(isolation(VerifierSettings().sandbox).python)
    assert graded("def f(): return 1", {"test": "assert f() == 1"}, True, sandbox={"command": own}).reward == 1
    with pytest.raises(InputError, match="reach this machine's files and network"):
        require_sandbox(VerifierSettings(sandbox={"command": sys.executable}))
    assert graded("print(1)", PRINTS_ONE, True, sandbox={"isolate": False}).reward == 1


@pytest.mark.parametrize("script", [None, REFUSES])
def test_without_a_sandbox_nothing_runs_and_the_remedy_is_named(script, recipe, tmp_path, monkeypatch, bubblewrap_is):
    bubblewrap_is(script)
    monkeypatch.setattr(landlock, "why_unavailable", lambda: "it needs Linux 5.13")
    with pytest.raises(
        InputError, match=f"{'No permissions' if script else 'not installed'}.*apt-get install bubblewrap"
    ):
        run(recipe, tmp_path / "store", "reward.verifier=code")
    checks = examine(session(tmp_path / "store"), load_settings(str(recipe), ["reward.verifier=code"]))
    assert "bubblewrap" in next(check for check in checks if not check["ok"] and check["check"] == "sandbox")["detail"]
