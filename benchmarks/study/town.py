"""The map of the `maze` task: a grid of squares, each named by a letter, with some of the streets closed."""

import random
from functools import cache
from string import ascii_letters

SIDE, CLOSED = 7, 20
SQUARES = ascii_letters[: SIDE**2]


def distance(one, other):
    """In streets, if none were closed."""
    places = (divmod(SQUARES.index(square), SIDE) for square in (one, other))
    return sum(abs(here - there) for here, there in zip(*places, strict=True))


@cache
def streets_from(start):
    """To each square, by the open ones."""
    away = {start: 0}
    for here in (reached := [start]):
        reached += (new := [own for own in STREETS[here] if own not in away])
        away |= dict.fromkeys(new, away[here] + 1)
    return away


def _open_streets():
    rng, streets, closed = random.Random(0), {square: list(own) for square, own in NEIGHBOURS.items()}, 0
    while closed < CLOSED:
        one = rng.choice(SQUARES)
        other = rng.choice(streets[one])
        if len(streets[one]) > 2 and len(streets[other]) > 2:
            streets[one].remove(other)
            streets[other].remove(one)
            closed += 1
    return streets


NEIGHBOURS = {square: [other for other in SQUARES if distance(square, other) == 1] for square in SQUARES}
STREETS = _open_streets()
