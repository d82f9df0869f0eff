"""A task with many right answers to each problem: `aq=` asks for a route from square a to square q, such as `bijq`."""

import random
from dataclasses import dataclass
from itertools import permutations
from string import ascii_letters

import torch
from task import SmallTask, descend
from town import NEIGHBOURS, SQUARES, STREETS, distance, streets_from

_STEPS, _BATCH, _RATE, _LONGEST_STROLL = 600, 128, 3e-3, 6
_PROMPT, _UNSCORED = len("aq="), -100


def beeline(rng, start):
    """It heads straight for some square, through closed streets too, so it is often wrong."""
    route, goal = start, rng.choice(SQUARES.replace(start, ""))
    while (here := route[-1]) != goal:
        route += rng.choice([own for own in NEIGHBOURS[here] if distance(own, goal) < distance(here, goal)])
    return route


def stroll(rng, start):
    """It keeps to the open streets, but does not go far."""
    route = start
    for _ in range(rng.randint(1, _LONGEST_STROLL)):
        if onward := [own for own in STREETS[route[-1]] if own not in route]:
            route += rng.choice(onward)
    return route


def shortest_route(rng, start):
    route, goal = start, rng.choice(SQUARES.replace(start, ""))
    away = streets_from(goal)
    while (here := route[-1]) != goal:
        route += rng.choice([own for own in STREETS[here] if away[own] < away[here]])
    return route


@dataclass(frozen=True, kw_only=True)
class Maze(SmallTask):
    """Pretraining shows no long right route that needs a detour, so only training can find those."""

    def problems(self):
        random.Random(1).shuffle(ends := list(map("".join, permutations(SQUARES, 2))))
        return ((f"{own}=", own) for own in ends)

    def pretrain(self, model, held_out):
        self._imitate(model, held_out, lambda rng, start: (beeline if rng.random() < 0.5 else stroll)(rng, start))

    def strengthen(self, model, held_out):
        self._imitate(model, held_out, shortest_route)

    def _imitate(self, model, held_out, walk):
        rng, optimizer = random.Random(0), torch.optim.AdamW(model.parameters(), _RATE, betas=(0.9, 0.98))
        for left in range(_STEPS, 0, -1):
            optimizer.param_groups[0]["lr"] = _RATE * min(1, 4 * left / _STEPS)
            starts = (rng.choice(SQUARES) for _ in range(_BATCH))
            routes = (walk(rng, start) for start in starts)
            texts = (f"{route[0]}{route[-1]}={route[1:]}" for route in routes)
            rows = [self.tokens(text) for text in texts if text[:_PROMPT] not in held_out]
            labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=_UNSCORED)
            tokens, labels[:, :_PROMPT] = labels.clamp(min=0), _UNSCORED
            descend(model(tokens, labels=labels).loss, model, optimizer)


MAZE = Maze(
    characters=ascii_letters + "=",
    splits={"train": 512, "validation": 200, "test": 300},
    width=64,
    layers=2,
    max_tokens=16,
    verifier="open_route",
    budget=120e9,
    rates=(1.5e-4, 3e-4, 6e-4),
)
