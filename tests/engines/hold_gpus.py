"""Places a learner and two samplers on the GPUs of a Ray cluster, and keeps them.

It prints where they are, and why a larger run and the samplers' node are refused.
"""

import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import LOCK_STEP
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.engines.ray.ranks import Ranks
from sgpo_core.errors import FirstFailure, InputError

cluster, logs = sys.argv[1:]
layout = Layout("cuda", gpus=(0, 1, 2), ranks=3, samplers=2, tensor_parallel=2, cluster=cluster)
placement = Placement(layout, lambda message: print(message, file=sys.stderr, flush=True))
sides = [
    Ranks(replace(layout, part=part), Base("", 0), Path(logs), placement, FirstFailure())
    for part in (range(1), range(1, 3))
]
places = [place for side in sides for place in side.place().values()]


def refusal(action):
    try:
        action()
    except InputError as error:
        return str(error)


with closing(WorkerGroup(ResourceSettings(cluster=cluster, gpus=8), print, LOCK_STEP)) as larger:
    too_small = refusal(larger.choose)
checking = sides[1].send("start", layout, Base("", 0), places[1], to=[1])
lacking = refusal(lambda: sides[1].results(checking))
found = [[each.address, each.rank, each.local_rank, each.gpus] for each in places]
print(json.dumps([found, too_small, lacking]), flush=True)
time.sleep(600)
