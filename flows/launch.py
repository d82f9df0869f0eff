"""Runs a flow from the command line."""

import os
import sys
from argparse import Namespace
from typing import Any

from sgpo.flows.server import configured_url, prefect_server
from sgpo_core.commands.arguments import Launch
from sgpo_core.errors import SgpoError


def run_flow(launch: Launch, arguments: Namespace) -> dict[str, Any]:
    if not configured_url() and (cached := launch.if_cached()):
        return cached
    parameters = {"recipe": arguments.recipe, "store": str(arguments.store), "overrides": arguments.overrides}
    # The terminal gets our own messages. Prefect's log, with its tracebacks, stays in the UI.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with prefect_server() as wait_for_server:
        from prefect.exceptions import TerminationSignal

        from sgpo.flows.deployments import FLOWS

        wait_for_server()
        try:
            require_api()
            result: dict[str, Any] = FLOWS[launch.deployment](**parameters, **launch.parameters)
        except TerminationSignal as stop:
            sys.exit(128 + stop.signal)
        finally:
            _flush()
    return result


def require_api() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            where = client.api_url.copy_with(userinfo=b"")
            raise SgpoError(
                f"The Prefect server at {where} does not answer ({type(error).__name__}). "
                "Start it, or unset PREFECT_API_URL so that sgpo starts its own."
            )


def _flush() -> None:
    """Logs and task states are sent in the background, and must arrive before our server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=10)
