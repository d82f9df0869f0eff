"""Lets a run that was cancelled end as cancelled. Prefect would take the signal that stops it for a crash."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec
from uuid import UUID

from prefect import get_client
from prefect.exceptions import CancelledRun, TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled

STOPPED = "Stopped. A run with the same settings goes on from here."
_P = ParamSpec("_P")


def cancellable(function: Callable[_P, Any], within_ours: bool = False) -> Callable[_P, Any]:
    """For a flow's function. Within a user's own flow, the signal goes on to that flow."""

    @wraps(function)
    def run(*arguments: _P.args, **keywords: _P.kwargs) -> Any:
        try:
            return function(*arguments, **keywords)
        except (TerminationSignal, CancelledRun):
            if (within_ours or not flow_run.get_parent_flow_run_id()) and _was_cancelled():
                return Cancelled(message=STOPPED)
            raise

    return run


def _was_cancelled() -> bool:
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(flow_run.get_root_flow_run_id())).state
    return bool(state and (state.is_cancelling() or state.is_cancelled()))


def _is_no_error(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith("Finished in state Cancelled"):
        record.levelno, record.levelname = logging.INFO, "INFO"
    return not (record.exc_info and isinstance(record.exc_info[1], CancelledRun) and STOPPED in str(record.exc_info[1]))


for _logger in ("prefect.task_runs", "prefect.flow_runs"):
    logging.getLogger(_logger).addFilter(_is_no_error)
