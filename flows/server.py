"""A Prefect server on loopback that ends with the command, for users who have not named their own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from filelock import FileLock

from sgpo_core.collector import postpone_full_collections
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import die_with_parent

_HOST = "127.0.0.1"
_START_SECONDS = 300


@contextmanager
def prefect_server(port: int | None = None) -> Iterator[Callable[[], None]]:
    """Sets PREFECT_API_URL, so it comes before importing Prefect. Yields a function that waits until it answers.

    With a port it also serves the UI and runs deployments. Either way it uses Prefect's usual database, so every
    run shows in the UI.
    """
    if configured_url():
        yield lambda: None
        return
    home = _prefect_home()
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # Two servers that create or migrate one database at the same time break it.
        starting = FileLock(home / "sgpo-server.lock")
        starting.acquire()
        stack.callback(starting.release, force=True)
        log = stack.enter_context(tempfile.TemporaryFile())
        with _listener(port or 0) as listener:
            address = listener.getsockname()
            os.environ["PREFECT_API_URL"] = f"http://{_HOST}:{address[1]}/api"
            stack.callback(os.environ.pop, "PREFECT_API_URL")
            arguments = [str(listener.fileno()), str(os.getpid()), "full" if port else "brief"]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sgpo.flows.server", *arguments],
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(_stop, process)

        def wait() -> None:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(address[1]):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SgpoError(f"Prefect's server did not start:\n{log.read()[-3000:].decode(errors='replace')}")
                time.sleep(0.1)
            starting.release()

        yield wait


def _prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()


def configured_url() -> str | None:
    """From the environment or the active profile. Asking Prefect would cost the seconds that the server needs."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    with suppress(FileNotFoundError):
        path = Path(os.environ.get("PREFECT_PROFILES_PATH", _prefect_home() / "profiles.toml"))
        profiles = tomllib.loads(path.read_text())
        active = os.environ.get("PREFECT_PROFILE", profiles.get("active"))
        url = profiles.get("profiles", {}).get(active, {}).get("PREFECT_API_URL")
    return url


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on port {port}: {error}. Choose another --port, or set PREFECT_API_URL to use a server "
            "that is already running."
        ) from None


def _answers(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=5)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _serve(descriptor: int, parent: int, full: bool) -> None:
    die_with_parent(parent)
    postpone_full_collections()
    os.environ["PREFECT_UI_API_URL"] = "/api"
    os.environ["PREFECT_UI_ENABLED"] = str(full)
    import uvicorn
    from prefect.server.api.server import create_app

    if full:
        from sgpo.tasks.busy_database import repeating
        from sgpo.tasks.reports import serve_reports
    app = repeating(serve_reports(create_app())) if full else create_app(ephemeral=True)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "full")
