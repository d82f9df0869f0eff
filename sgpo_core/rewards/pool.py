"""Grading processes that can be killed. A thread cannot be stopped, and sympy can hang inside one C call."""

import json
import os
import selectors
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import END_TREE
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rewards.health import STRAY_FAILURES
from sgpo_core.rewards.verifier import Verifier

START_SECONDS = 300
_ONE_PROBLEMS_ANSWERS = 16


class Worker:
    def __init__(self) -> None:
        # -P: a math.py in the working folder must not hide the real one. In a session of its own, it survives a
        # kill of the run's process group, and can end whatever a user's function has started.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "sgpo_core.rewards.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: object, seconds: float) -> dict[str, Any]:
        """Raises TimeoutError when no reply comes in time. A death is a reply that holds an error."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with suppress(BrokenPipeError):
            requests.write(json.dumps(message).encode() + b"\n")
            requests.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(replies, selectors.EVENT_READ)
            if not selector.select(seconds):
                raise TimeoutError
        line = replies.readline()
        if not line.endswith(b"\n"):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            return {"error": f"the grading process died with status {self._process.returncode}"}
        return dict(json.loads(line))

    def kill(self) -> None:
        self._process.send_signal(END_TREE)

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass


class Pool:
    """Each thread starts a worker when it first needs one, and outlives it, as `die_with_parent` asks."""

    def __init__(self, verifier: Verifier, size: int) -> None:
        self._settings, function = verifier.settings, verifier.function
        self._setup = {"function": function and asdict(function), "memory_mb": self._settings.memory_mb}
        # Of the built-in rules' answers only the hardest come here, so their time-outs say little of the rest.
        self._may_hang = function is not None and self._settings.max_failure_share < 1
        self._hung_on: list[tuple[str, ...]] = []
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="sgpo-grader")
        self._workers: dict[int, Worker] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._failure: SgpoError | None = None

    def submit(self, arguments: tuple[str, ...], answer: str | None) -> Future[Grade]:
        return self._threads.submit(self._grade, arguments, answer)

    def start_one(self) -> None:
        self._threads.submit(self._worker).result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.kill()
        self._threads.shutdown()
        while self._workers:
            self._workers.popitem()[1].close()

    def _grade(self, arguments: tuple[str, ...], answer: str | None) -> Grade:
        worker = self._worker()
        try:
            reply = worker.ask(arguments, self._settings.timeout_seconds)
        except TimeoutError:
            self._discard()
            self._note_time_out(arguments[1:])
            return Grade(Verdict.TIMEOUT, answer)
        self._may_hang = False
        self._refuse_if_closed()
        if "error" in reply:
            return Grade(Verdict.ERROR, answer, reply["error"])
        return Grade(Verdict.of(reply["right"]), answer)

    def _note_time_out(self, problem: tuple[str, ...]) -> None:
        """Gives up on a function that has never returned. A single problem may hang a sound one."""
        if self._may_hang:
            self._hung_on.append(problem)
            count = len(self._hung_on)
            if count > STRAY_FAILURES and (len(set(self._hung_on)) > 1 or count > _ONE_PROBLEMS_ANSWERS):
                self._failure = SgpoError(
                    f"Grading failed on the first {count} answers (time-outs: {count}): {self._settings.verifier} has "
                    f"not returned once. The time limit is reward.timeout_seconds = {self._settings.timeout_seconds:g}."
                )
                raise self._failure

    def _worker(self) -> Worker:
        if self._failure:
            raise self._failure
        worker = self._workers.get(threading.get_ident())
        if worker and worker.alive:
            return worker
        self._discard()
        with self._lock:
            self._refuse_if_closed()
            worker = self._workers[threading.get_ident()] = Worker()
        try:
            error = worker.ask(self._setup, START_SECONDS).get("error")
        except TimeoutError:
            error = f"it was still loading after {START_SECONDS} s"
        if error:
            self._discard()
            self._refuse_if_closed()
            kind = InputError if self._setup["function"] else SgpoError
            self._failure = kind(f"reward.verifier: cannot load {self._settings.verifier}: {error}")
            raise self._failure
        return worker

    def _discard(self) -> None:
        with self._lock:
            worker = self._workers.pop(threading.get_ident(), None)
        if worker:
            worker.close()

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise SgpoError("The grader was closed before this answer was graded.")
