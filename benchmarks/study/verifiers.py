import re
from itertools import pairwise

from town import STREETS


def last_number(completion, gold):
    numbers = re.findall(r"\d+", completion)
    return bool(numbers) and int(numbers[-1]) == int(gold)


def open_route(completion, gold):
    start, goal = gold
    route = start + completion
    return route[-1] == goal and all(there in STREETS.get(here, ()) for here, there in pairwise(route))
