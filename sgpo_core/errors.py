"""Failures whose message is written for the user, and shown without a traceback."""


class SgpoError(Exception):
    """A run failed for a known reason. The command exits with 1."""


class InputError(SgpoError):
    """A setting, file or model is at fault. Never retried; the command exits with 2."""


class DownloadError(SgpoError):
    """A download failed in a way that may pass, so Prefect retries it."""
