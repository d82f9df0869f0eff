"""`sgpo serve`."""

import os
from argparse import Namespace
from contextlib import suppress
from typing import Any

from rich.console import Console

from sgpo.flows.launch import require_api
from sgpo.flows.server import prefect_server
from sgpo.flows.terminal import plain_console
from sgpo_core.config.load import load_settings


def run(arguments: Namespace) -> dict[str, Any]:
    load_settings(None, arguments.overrides)
    # Runs inherit this. They print their own messages, which Prefect's console log would repeat.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "WARNING")
    with prefect_server(arguments.port) as wait_for_server:
        from prefect.settings import get_current_settings

        from sgpo.flows.deployments import FLOWS, serve_deployments

        wait_for_server()
        require_api()
        settings, names = get_current_settings(), [f"sgpo/{name}" for name in FLOWS]
        plain_console(stderr=True).print(
            f"The Prefect UI is at {settings.ui_url}\nServing {', '.join(names)}\n\nIn another terminal:\n"
            f"  export PREFECT_API_URL={settings.api.url}\n"
            "  prefect deployment run sgpo/full-pipeline --param alpha=0.2 --watch",
            soft_wrap=True,
        )
        with suppress(KeyboardInterrupt):
            serve_deployments(arguments.store, arguments.overrides, arguments.limit)
    return {"deployments": names}


def show(result: dict[str, Any], console: Console) -> None:
    console.print("Stopped serving.")
