"""Places a learner and two samplers on the GPUs of a Ray cluster, prints where they are, and keeps them."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.engines.ray.ranks import Ranks
from sgpo_core.errors import FirstFailure

cluster, logs = sys.argv[1:]
layout = Layout("cuda", gpus=(0, 1, 2), ranks=3, samplers=2, tensor_parallel=2, cluster=cluster)
placement = Placement(layout, lambda message: print(message, file=sys.stderr, flush=True))
sides = [
    Ranks(replace(layout, part=part), Base("", 0), Path(logs), placement, FirstFailure())
    for part in (range(1), range(1, 3))
]
places = [place for side in sides for place in side.place().values()]
print(json.dumps([[each.address, each.rank, each.local_rank, each.gpus] for each in places]), flush=True)
time.sleep(600)
