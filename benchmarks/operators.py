"""Where the time goes at GSM8K's lengths, by torch operator: decoding 8 groups of 8, and updating on one."""

import random

from common import model_folder
from torch.profiler import profile

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.cost.shape import read_shape
from sgpo_core.engines.hardware import choose_layout
from sgpo_core.engines.layout import Base
from sgpo_core.engines.local import LocalEngines
from sgpo_core.rollout.sample_queue import sample_all
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.options import UpdateOptions


def print_shares(title, recorded):
    seconds = {event.key: event.self_cpu_time_total / 1e6 for event in recorded.key_averages()}
    print(f"{title}: {sum(seconds.values()):.1f} s")
    for name in sorted(seconds, key=seconds.get, reverse=True)[:16]:
        print(f"{seconds[name] / sum(seconds.values()):4.0%} {name}")
    return seconds


if __name__ == "__main__":
    engines = LocalEngines(choose_layout(ResourceSettings(), 0, False), Base(model_folder(), 8192), "cpu")
    engines.start_training(UpdateOptions(1e-6, 128), None, 0)
    rng, wins = random.Random(0), [True, False] * 4
    rollouts = [Completion(rng.choices(range(1000), k=128), [-1.0] * 128) for _ in range(8)]
    groups = [Group("problem", rng.choices(range(1000), k=90), rollouts, list(map(float, wins)), wins)]
    engines.update(groups, 1)
    with profile() as recorded:
        work = engines.update(groups, 2).work
    seconds = print_shares("The update", recorded)
    in_products = sum(seconds.get(name, 0.0) for name in ("aten::mm", "mkldnn::_linear_pointwise"))
    print(f"The products alone run at {read_shape(model_folder()).flops(work) / in_products / 1e9:.0f} GFLOP/s.")
    requests = [Request(rng.choices(range(1000), k=90), range(8 * n, 8 * n + 8)) for n in range(8)]
    engines.sync(2)
    with profile() as recorded:
        sample_all(engines.queue, requests, Decoding(128, ()))
    print_shares("Decoding", recorded)
