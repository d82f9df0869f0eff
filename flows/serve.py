"""`sgpo serve`."""

import os
import re
import threading
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from sgpo.flows.launch import require_api
from sgpo.flows.server import prefect_server
from sgpo_core.commands.arguments import Output, count
from sgpo_core.commands.terminal import plain_console
from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError

_SECONDS_BETWEEN_LOOKS = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=4200, help="the port on 127.0.0.1 (4200)")
    parser.add_argument("--limit", type=count, default=1, help="how many runs may go at once (1)")
    parser.add_argument("--pool", metavar="NAME", help="leave the runs to the workers of this Prefect work pool")


def main(arguments: Namespace) -> Output:
    load_settings(None, arguments.overrides)
    pool = arguments.pool
    if pool is not None and not re.fullmatch(r"(?!prefect)[\w.-]+", pool, re.IGNORECASE):
        raise InputError(
            f"--pool takes letters, digits, dots and dashes, and no name that starts with prefect: {pool!r}."
        )
    if pool and not arguments.store.is_absolute():
        raise InputError(
            "With --pool, give --store as an absolute path on the GPU host. Workers run in a temporary folder."
        )
    # Runs inherit this. They print their own messages, which Prefect's console log would repeat.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "WARNING")
    with prefect_server(arguments.port) as wait_for_server:
        from prefect.settings import get_current_settings

        from sgpo.flows.deployments import FLOWS, deploy_to_pool, serve_deployments

        wait_for_server()
        require_api()
        settings, names = get_current_settings(), [f"sgpo/{name}" for name in FLOWS]
        worker = ""
        if pool:
            deploy_to_pool(arguments.store, arguments.overrides, pool)
            worker = f"  prefect worker start --pool {pool} --limit {arguments.limit}    # on the GPU host\n"
        plain_console(stderr=True).print(
            f"The Prefect UI is at {settings.ui_url}\nServing {', '.join(names)}\n\nIn another terminal:\n"
            f"  export PREFECT_API_URL={settings.api.url}\n{worker}"
            "  prefect deployment run sgpo/full-pipeline --param alpha=0.2 --watch",
            soft_wrap=True,
        )
        threading.Thread(target=_keep_the_list_true, daemon=True).start()
        with suppress(KeyboardInterrupt):
            if pool:
                threading.Event().wait()
            else:
                serve_deployments(arguments.store, arguments.overrides, arguments.limit)
    return {"deployments": names}, ["Stopped serving."]


def _keep_the_list_true() -> None:
    from sgpo.flows.listing import name_waiting_runs
    from sgpo.tasks.attempts import end_killed_runs

    while True:
        for chore in (end_killed_runs, name_waiting_runs):
            # The server may be busy, and a run's parameters may be anything if their validation was turned off.
            with suppress(Exception):
                chore()
        time.sleep(_SECONDS_BETWEEN_LOOKS)
