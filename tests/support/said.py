"""Episodes with a policy whose turns each test writes."""

import json
from concurrent.futures import Future

from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.rollout.sampler import Rollout
from support.episodes import chat_tokenizer, playing

TOKENIZER = chat_tokenizer()


class Says(SampleQueue):
    slots = 8

    def __init__(self, *turns):
        self.turns, self.prompts, self.seeds = list(turns), [], []

    def submit(self, requests, decoding):
        return [[self._turn(request, seed, request.limit(decoding)) for seed in request.seeds] for request in requests]

    def _turn(self, request, seed, limit):
        self.prompts.append(TOKENIZER.decode(request.prompt))
        self.seeds.append(seed)
        tokens = TOKENIZER.encode(self.turns.pop(0) + "<eos>")[:limit]
        (turn := Future()).set_result(Rollout(0, 0, tokens, [-1.0] * len(tokens), tokens[-1] == 0, [0] * len(tokens)))
        return turn


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(*turns, max_tokens=2000, question="?7", **own):
    [trajectory] = playing(
        says := Says(*turns), TOKENIZER, [question], max_tokens=max_tokens, **{"context": 4000} | own
    )
    return trajectory, says


def told(trajectory):
    return [part.partition("<eos>")[0] for part in trajectory.episode.transcript.split("<tool>")[1:]]
