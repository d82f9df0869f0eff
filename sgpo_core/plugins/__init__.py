"""A user's `file.py:name`: found, identified by all the code that it loads, and run only while that is the same."""

from sgpo_core.plugins.function import UserFunction

__all__ = ["UserFunction"]
