"""Ties a child process to its parent, so that no worker outlives a run that was killed."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

END_TREE = signal.SIGUSR1
"""Send this to a process that called `die_with_descendants`. SIGKILL would leave its descendants behind."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Call first thing in a child, with the id of the process that started it.

    Linux sends the signal when the starting *thread* ends, so start children from a thread that outlives them.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)
    else:
        threading.Thread(target=_watch, args=(parent, by), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def die_with_descendants(parent: int, afterwards: Callable[[], object] = lambda: None) -> None:
    """Like `die_with_parent`, for a child that runs others' code: whatever that code starts ends with it.

    A killed process cannot clean up, so this forks, and returns in the fork. The original waits until the fork ends,
    the parent dies or END_TREE comes. Then it kills what is left, runs `afterwards`, and exits with the fork's status
    as a shell gives it.
    """
    import psutil  # A bare GPU host, which imports this file, may lack it.

    signal.pthread_sigmask(signal.SIG_BLOCK, [END_TREE])
    if sys.platform == "linux":
        # Orphans become our children, even daemons in a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    original, fork = os.getpid(), os.fork()
    if not fork:
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [END_TREE])
        return die_with_parent(original)

    def end_fork(*_: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(fork, signal.SIGKILL)

    signal.signal(END_TREE, end_fork)
    die_with_parent(parent, END_TREE)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [END_TREE])
    while (ended := os.wait())[0] != fork:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(fork, signal.SIGKILL)
    while _has_children() and (orphans := psutil.Process().children()):
        for orphan in orphans:
            orphan.kill()
            os.waitpid(orphan.pid, 0)
    afterwards()
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def leave_signals_to_parent() -> None:
    """Ctrl-C and Slurm signal every process of a job, but the parent needs its workers while it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def let_children_take_signals() -> None:
    """An ignored signal stays ignored in every descendant, where a user's `terminate()` would then do nothing."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


def _has_children() -> bool:
    """psutil would read about every process of the machine to tell."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _watch(parent: int, by: signal.Signals) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), by)
