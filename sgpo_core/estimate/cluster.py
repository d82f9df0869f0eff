"""The hardware: sustained rates of one device, and the links between devices. Units are bytes, FLOPs and seconds."""

import os
import subprocess
from dataclasses import dataclass, replace
from math import ceil, log2

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.cores import usable_cores, usable_memory
from sgpo_core.engines.host import installed
from sgpo_core.errors import InputError

GIB = 2**30
COMPUTE_SHARE = 0.4
"""Of a data sheet's FLOPs: what best fits other trainers' times on H100s, in benchmarks/estimate.py."""
# Assumed shares of the memory's bandwidth and of the links.
_BANDWIDTH, _LINKS = 0.7, 0.7
_NODE_GPUS = 8
_HOP_SECONDS = 5e-6


@dataclass(frozen=True)
class Device:
    name: str
    memory: float
    flops: float
    bandwidth: float
    link: float
    """To a device of the same node, one way."""
    network: float
    """To other nodes, for each device."""
    layer_seconds: float = 40e-6
    """What a layer's pass costs however little it computes."""
    runtime_bytes: float = 2 * GIB
    """Held by the libraries before any model is loaded."""
    is_gpu: bool = True


def _gpu(name: str, mebibytes: int, flops: float, bandwidth: float, link: float, network: float) -> Device:
    rates = flops * COMPUTE_SHARE, bandwidth * _BANDWIDTH, link * _LINKS, network * _LINKS
    return Device(name, mebibytes * 2**20, *rates)


# SXM cards: dense bfloat16, NVLink, and one InfiniBand port each.
PRESETS = {
    "h100": _gpu("H100", 81559, 989e12, 3.35e12, 450e9, 50e9),
    "h200": _gpu("H200", 143771, 989e12, 4.8e12, 450e9, 50e9),
    "a100": _gpu("A100", 81920, 312e12, 2.039e12, 300e9, 25e9),
}


@dataclass(frozen=True)
class Cluster:
    device: Device
    devices: int = 1
    nodes: int = 1
    has_vllm: bool = True

    @property
    def per_node(self) -> int:
        return self.devices // self.nodes

    @property
    def gpus(self) -> int:
        return self.devices * self.device.is_gpu

    def resized(self, devices: int) -> "Cluster":
        return replace(self, devices=devices, nodes=ceil(devices / max(self.per_node, _NODE_GPUS)))

    def gather_seconds(self, size: float, members: int, stride: int = 1) -> float:
        """A ring all-gather or reduce-scatter, among devices that lie `stride` apart. An all-reduce is two."""
        if members == 1:
            return 0.0
        rate = self.device.link
        if members * stride > self.per_node:
            # The members that share a node pool their network ports.
            rate = min(rate, self.device.network * max(1, self.per_node // stride))
        return size * (members - 1) / members / rate + _HOP_SECONDS * log2(members)


def find_cluster(
    resources: ResourceSettings, name: str | None = None, gpus: int | None = None, nodes: int | None = None
) -> tuple[Cluster, bool]:
    """And whether it is this machine. Unnamed, it is, unless more GPUs are asked for than there are."""
    wanted = len(resources.gpus) if isinstance(resources.gpus, tuple) else resources.gpus
    if name is None or name.lower() == "local":
        cards = [] if wanted == 0 and not gpus else local_gpus()
        if name and (nodes or 1) > 1:
            raise InputError("--cluster local is one node. Name a preset to use --nodes.")
        if name and gpus and gpus > len(cards):
            raise InputError(f"--gpus asks for {gpus} GPUs, and this machine has {len(cards)}. Name a preset.")
        if name or not (gpus or nodes or (wanted or 0) > len(cards)):
            if cards:
                return Cluster(cards[0], gpus or min(wanted or len(cards), len(cards)), 1, installed("vllm")), True
            return cpu_cluster(resources.cpu_ranks, usable_cores()), True
    return preset_cluster(name or "h100", gpus or (None if nodes else wanted), nodes), False


def preset_cluster(name: str, gpus: int | None, nodes: int | None) -> Cluster:
    if name.lower() not in PRESETS:
        raise InputError(f"There is no cluster {name!r}. Give one of: {', '.join(PRESETS)}, local.")
    gpus = gpus or _NODE_GPUS * (nodes or 1)
    nodes = nodes or ceil(gpus / _NODE_GPUS)
    if gpus % nodes:
        raise InputError(f"{gpus} GPUs cannot be spread evenly over {nodes} nodes. Change --gpus or --nodes.")
    return Cluster(PRESETS[name.lower()], gpus, nodes)


def cpu_cluster(ranks: int, cores: int) -> Cluster:
    """Ranks that share this machine's memory, and cores of a typical speed."""
    whole = usable_memory().total, 60e9 * min(cores, 16), 8e9 * min(cores, 6)
    memory, flops, bandwidth = (amount / ranks for amount in whole)
    return Cluster(Device("CPU", memory, flops, bandwidth, 1e9, 1e9, 4e-4, 0.6 * GIB, is_gpu=False), ranks)


def local_gpus() -> list[Device]:
    """Asks the driver, which is much quicker than importing torch. A card with no preset gets the A100's rates."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout.splitlines()
        cards = [(name, float(memory) * 2**20) for name, _, memory in (line.rpartition(",") for line in lines)]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cards = cards[: sum(part.strip() not in ("", "-1") for part in visible.split(","))]
    return [replace(preset_for(name), name=name, memory=memory) for name, memory in cards]


def preset_for(card: str) -> Device:
    return next((device for name, device in PRESETS.items() if name in card.lower()), PRESETS["a100"])
