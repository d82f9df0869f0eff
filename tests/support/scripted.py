"""A sampler and a learner without a model, whose answers the test decides."""

import threading
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.environment import OneAnswer
from sgpo_core.rl.sampled_steps import Collector, SampledSteps
from sgpo_core.rl.trajectory import Problem
from sgpo_core.rollout.sample_queue import LocalQueue
from sgpo_core.rollout.sampler import Decoding, Rollout
from sgpo_core.training.groups import Update


def grade(attempt):
    future = Future()
    future.set_result(Grade(Verdict.of(attempt.completion.endswith("1")), None))
    return future


class Scripted:
    """It draws one token a pass of `answer(problem_id, seed)`. One that ends in 1 is right."""

    def __init__(self, answer, slots=256, version=0):
        self._answer, self.slots, self.version, self.passes = answer, slots, version, 0
        self._waiting, self._running, self._lock = deque(), [], threading.Lock()
        self.asked, self.widths, self.syncs_while_busy = [], [], 0

    def steps(self, source, numbers, pending=(), expected=lambda name: 0):
        tokenizer = SimpleNamespace(decode=lambda tokens, **_: "".join(map(str, tokens)))
        environment, decoding = OneAnswer(tokenizer, grade), Decoding(999, ())
        collector = Collector(
            lambda name: Problem(name, [name], expected_tokens=expected(name)),
            environment,
            LocalQueue(self),
            decoding,
            0,
        )
        return SampledSteps(source, collector, numbers, pending)

    @property
    def busy(self):
        return bool(self._waiting or self._running)

    def add(self, requests, decoding):
        self.asked.append([(request.prompt[0], len(request.seeds)) for request in requests.values()])
        for number, request in requests.items():
            for index, seed in enumerate(request.seeds):
                tokens = self._answer(request.prompt[0], seed)
                self._waiting.append(Rollout(number, index, tokens, [0.0] * len(tokens), False, []))

    def abort(self, requests):
        self._waiting = deque(each for each in self._waiting if each.request not in requests)
        self._running = [each for each in self._running if each.request not in requests]

    def step(self):
        with self._lock:
            while self._waiting and len(self._running) < self.slots:
                self._running.append(self._waiting.popleft())
            self.passes += 1
            self.widths.append(len(self._running))
            for each in self._running:
                each.versions.append(self.version)
            ended = [each for each in self._running if len(each.versions) == len(each.tokens)]
            self._running = [each for each in self._running if len(each.versions) < len(each.tokens)]
            return ended

    def update(self, groups, step, progress):
        return Update({})

    def sync(self, version):
        with self._lock:
            self.syncs_while_busy += self.busy
            self.version = version
