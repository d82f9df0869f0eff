"""The study's tasks, by name."""

from arithmetic import REMAINDERS, TOTALS
from maze import MAZE
from ranks import RANKS

TASKS = {"totals": TOTALS, "remainders": REMAINDERS, "maze": MAZE, "ranks": RANKS}
