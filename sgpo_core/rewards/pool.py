"""Grading processes that can be killed. A thread cannot be stopped, and sympy can hang inside one C call."""

import json
import os
import selectors
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from sgpo_core.cores import usable_cores
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import END_TREE
from sgpo_core.plugins.probe import LOAD_SECONDS
from sgpo_core.rewards.grade import Failure, Logged, Score
from sgpo_core.rewards.health import STRAY_FAILURES
from sgpo_core.rewards.scorer import ScorerOptions

MAX_DEFAULT_WORKERS = 8
_ONE_PROBLEMS_ANSWERS = 16
# A worker awaits this many calls of an async function at once.
_ASYNC_CALLS = 16


def _fields(value: Any) -> dict[str, Any]:
    """`asdict` would copy each token id on its own."""
    return {field.name: getattr(value, field.name) for field in fields(value)}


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
            requests.write(json.dumps(message, default=_fields).encode() + b"\n")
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


@dataclass(frozen=True)
class _Call:
    arguments: Sequence[Any]
    """For each attempt."""
    problem: str
    """Describes it in a message."""
    scores: Sequence[Future[Score]]


class Pool:
    """Each thread starts a worker when it first needs one, and outlives it, as `die_with_parent` asks."""

    def __init__(self, options: ScorerOptions, loader: str | None) -> None:
        self._setting, self._settings, function = options.setting, options.settings, options.function
        self._label = f"{options.setting} = {options.settings.verifier}"
        size = options.workers or min(usable_cores(), MAX_DEFAULT_WORKERS)
        self._setup = {
            "function": function,
            "built_in": loader,
            "is_verifier": not options.is_added,
            "memory_mb": self._settings.memory_mb,
            "chat": self._settings.chat,
            "seconds": self._settings.timeout_seconds,
        }
        # Of the built-in rules' answers only the hardest come here, so their time-outs say little of the rest.
        self._may_hang = function is not None and self._settings.max_failure_share < 1
        self._hung_on: list[str] = []
        self.opened: set[str] = set()
        """The data files that a user's function has read, and that are not in its digest."""
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="sgpo-grader")
        self._waiting: deque[_Call] = deque()
        self._workers: dict[int, Worker] = {}
        self._traits: dict[str, Any] | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._failure: SgpoError | None = None

    def submit(self, arguments: Sequence[Any], problem: str) -> Sequence[Future[Score]]:
        """One call, with the arguments of one or more attempts at a problem."""
        self._waiting.append(call := _Call(arguments, problem, [Future() for _ in arguments]))
        self._threads.submit(self._serve)
        return call.scores

    def traits(self) -> dict[str, Any]:
        """What loading the function showed of it."""
        if self._traits is None:
            self._threads.submit(self._worker).result()
        return self._traits or {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.kill()
        self._threads.shutdown()
        while self._workers:
            self._workers.popitem()[1].close()
        while self._waiting:
            for score in self._waiting.pop().scores:
                score.cancel()

    def _serve(self) -> None:
        with self._lock:
            most = _ASYNC_CALLS if self._traits and self._traits.get("is_async") else 1
            calls = [self._waiting.popleft() for _ in range(min(most, len(self._waiting)))]
        futures = [future for call in calls for future in call.scores]
        try:
            scores = self._scores(calls) if calls else []
        except Exception as error:
            for future in futures:
                future.set_exception(error)
            return
        for future, score in zip(futures, scores, strict=True):
            future.set_result(score)

    def _scores(self, calls: Sequence[_Call]) -> list[Score]:
        worker, count = self._worker(), sum(len(call.arguments) for call in calls)
        # An async function's own limit comes first, and tells which call is late.
        seconds = (count + bool(self.traits().get("is_async"))) * self._settings.timeout_seconds
        try:
            reply = worker.ask([call.arguments for call in calls], seconds)
        except TimeoutError:
            self._discard()
            reply = {"timed_out": True}
        self._refuse_if_closed()
        self.opened.update(reply.get("opened", ()))
        scores: list[Score] = []
        for call, replies in zip(
            calls, reply.get("calls") or [[reply] * len(call.arguments) for call in calls], strict=True
        ):
            # Another call may be to blame for a time-out or a death.
            if len(calls) > 1 and ("calls" not in reply or any("timed_out" in own for own in replies)):
                scores += self._scores([call])
            else:
                scores += [self._score(own, call.problem) for own in replies]
        return scores

    def _score(self, reply: dict[str, Any], problem: str) -> Score:
        if "timed_out" in reply:
            self._note_time_out(problem)
            return Failure(f"{self._label} ran past reward.timeout_seconds on {problem}", timed_out=True)
        self._may_hang = False
        if "error" in reply:
            return Failure(f"{self._label} failed on {problem}: {reply['error']}")
        return None if reply["score"] is None else Logged(reply["score"], reply.get("metrics", {}))

    def _note_time_out(self, problem: str) -> None:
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
            traits = worker.ask(self._setup, LOAD_SECONDS)
        except TimeoutError:
            traits = {"error": f"it was still loading after {LOAD_SECONDS} s"}
        if error := traits.get("error"):
            self._discard()
            self._refuse_if_closed()
            kind = InputError if self._setup["function"] else SgpoError
            self._failure = kind(f"{self._setting}: cannot load {self._settings.verifier}: {error}")
            raise self._failure
        self._traits = traits
        self.opened.update(traits["opened"])
        return worker

    def _discard(self) -> None:
        with self._lock:
            worker = self._workers.pop(threading.get_ident(), None)
        if worker:
            worker.close()

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise SgpoError("The grader was closed before this answer was graded.")
