"""Keeps Python's garbage collector from slowing the start and the end of sgpo's own processes."""

import atexit
import gc

_FULL_PASS_EVERY = 1000


def postpone_full_collections() -> None:
    """Call first thing in a process of ours, never in a user's program.

    torch, transformers and Prefect import objects that never become garbage, and each full pass walks them all.
    Young cycles are still collected as usual, and the engines collect a dropped learner themselves.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_PASS_EVERY)
    atexit.register(gc.freeze)
