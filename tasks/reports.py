"""Links reports from the Prefect UI, and serves them beside it, since a web page may not link to a file."""

import re
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from uuid import uuid4

from prefect.artifacts import create_link_artifact
from prefect.settings import get_current_settings
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from sgpo_core.text import markdown_text

if TYPE_CHECKING:
    from sgpo_core.stages.made import Made

_FOLDER = "sgpo-reports"
_DEFAULT_SERVER = "http://127.0.0.1:4200"
# A report gets no part in the origin of Prefect's API.
_HEADERS = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}


def publish_report(made: "Made") -> None:
    # Not at the top, since the server imports this module and needs none of the pipeline.
    from sgpo_core.stages.report import REPORT

    file, key = made.path / REPORT, made.identity()
    path, works = f"/{_FOLDER}/{key}", "The link works while sgpo serve runs."
    try:
        _register(key, file)
    except OSError as error:
        works = f"The link does not work: {error}."
    description = markdown_text(f"{works} The file is {file}")
    create_link_artifact(_server_of(path) + path, "Open the report", key="report", description=description)


def serve_reports(app: Starlette) -> Starlette:
    """Adds the route to Prefect's app, ahead of the UI, which answers every path."""
    app.router.routes.insert(0, Route(f"/{_FOLDER}/{{key}}", _respond))
    return app


def _respond(request: Request) -> Response:
    key = request.path_params["key"]
    if re.fullmatch("[0-9a-f]+", key) and len(key) <= 64 and (file := _links() / key).is_file():
        return FileResponse(file, media_type="text/html", headers=_HEADERS)
    return PlainTextResponse("There is no such report. Its store may have been moved or cleaned.", 404)


def _links() -> Path:
    """One server shows the runs of every store, so reports are linked into a folder beside its database."""
    return Path(get_current_settings().home) / _FOLDER


def _register(key: str, file: Path) -> None:
    _links().mkdir(parents=True, exist_ok=True)
    draft = _links() / f".{uuid4().hex}"
    draft.symlink_to(file)
    draft.replace(_links() / key)


def _server_of(path: str) -> str:
    """This run's server if it serves the report. One that ends with the command does not."""
    api = urlsplit(get_current_settings().api.url or "")
    if api.scheme == "http" and api.hostname in ("127.0.0.1", "localhost"):
        connection = HTTPConnection(api.hostname, api.port, timeout=5)
        with suppress(OSError, HTTPException):
            try:
                connection.request("HEAD", path)
                if connection.getresponse().getheader("Content-Security-Policy") == "sandbox":
                    return f"http://{api.hostname}:{connection.port}"
            finally:
                connection.close()
    return _DEFAULT_SERVER
