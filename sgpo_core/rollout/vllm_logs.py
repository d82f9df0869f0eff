"""Keeps out of a rank's log those warnings of vLLM's that look like faults and are none."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_warning(logger: str, message: str) -> Iterator[None]:
    def is_another(record: logging.LogRecord) -> bool:
        return message not in str(record.msg)

    logging.getLogger(logger).addFilter(is_another)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_another)
