"""The hardware: sustained rates of one device, and the links between devices. Units are bytes, FLOPs and seconds."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, log2

from sgpo_core.cores import usable_cores, usable_memory
from sgpo_core.errors import InputError

GIB = 2**30
# Shares of a data sheet's peak that real kernels are assumed to sustain.
_COMPUTE, _BANDWIDTH, _LINKS = 0.45, 0.7, 0.7
_NODE_GPUS = 8
_HOP_SECONDS = 5e-6


@dataclass(frozen=True)
class Device:
    name: str
    memory: float
    flops: float
    """In passes over many tokens."""
    decode_flops: float
    bandwidth: float
    layer_seconds: float
    """What a layer's pass costs however little it computes."""
    optimizer_seconds: float
    """For each parameter."""
    runtime_bytes: float
    """Held by the libraries before any model is loaded."""
    link: float
    """To a device of the same node, one way."""
    network: float
    """To other nodes, for each device."""
    setup_seconds: float = 0.0
    """For each weight, whenever sampling starts."""
    is_gpu: bool = True


def _gpu(name: str, mebibytes: int, flops: float, bandwidth: float, link: float, network: float) -> Device:
    flops, bandwidth = flops * _COMPUTE, bandwidth * _BANDWIDTH
    # AdamW reads a weight, its gradient and two moments, and writes three of them back.
    rates = flops, flops, bandwidth, 40e-6, 28 / bandwidth
    return Device(name, mebibytes * 2**20, *rates, 2 * GIB, link * _LINKS, network * _LINKS)


# SXM cards: dense bfloat16, NVLink, and one InfiniBand port each.
PRESETS = {
    "h100": _gpu("H100", 81559, 989e12, 3.35e12, 450e9, 50e9),
    "h200": _gpu("H200", 143771, 989e12, 4.8e12, 450e9, 50e9),
    "a100": _gpu("A100", 81920, 312e12, 2.039e12, 300e9, 25e9),
}
PRESET_NOTE = (
    f"GPU rates are assumed, not measured: {_COMPUTE:.0%} of the data sheet's FLOPs, {_BANDWIDTH:.0%} of its memory "
    f"bandwidth and {_LINKS:.0%} of its links."
)


@dataclass(frozen=True)
class Cluster:
    device: Device
    devices: int = 1
    nodes: int = 1

    @property
    def per_node(self) -> int:
        return self.devices // self.nodes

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


def preset_cluster(name: str, gpus: int | None, nodes: int | None) -> Cluster:
    if name.lower() not in PRESETS:
        raise InputError(f"There is no cluster {name!r}. Give one of: {', '.join(PRESETS)}, local.")
    gpus = gpus or _NODE_GPUS * (nodes or 1)
    nodes = nodes or ceil(gpus / _NODE_GPUS)
    if gpus % nodes:
        raise InputError(f"{gpus} GPUs cannot be spread evenly over {nodes} nodes. Change --gpus or --nodes.")
    return Cluster(PRESETS[name.lower()], gpus, nodes)


def local_cpu() -> Device:
    """With a typical core's rates, until it is calibrated."""
    cores = usable_cores()
    flops, bandwidth = 40e9 * min(cores, 16), 8e9 * min(cores, 6)
    rates = flops, flops, bandwidth, 4e-4, 28 / bandwidth
    return Device("CPU", usable_memory().total, *rates, 0.6 * GIB, 1e9, 1e9, 8 / bandwidth, is_gpu=False)


def local_gpus() -> list[Device]:
    """Asks the driver, which is much quicker than importing torch. A card with no preset gets the A100's rates."""
    cards = _ask_driver("memory.total")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cards = cards[: sum(part.strip() not in ("", "-1") for part in visible.split(","))]
    devices = []
    for name, memory in cards:
        preset = next((device for key, device in PRESETS.items() if key in name.lower()), PRESETS["a100"])
        devices.append(replace(preset, name=name, memory=memory))
    return devices


def least_free_memory(gpus: Sequence[str]) -> float:
    """On any of these, by the host's names for them. 0 where the driver cannot tell."""
    return min((free for _, free in _ask_driver("memory.free", f"--id={','.join(gpus)}")), default=0)


def _ask_driver(amount: str, *options: str) -> list[tuple[str, float]]:
    """Each card's name, and that amount of memory. It is empty where there is no driver, or the driver cannot tell."""
    query = ["nvidia-smi", f"--query-gpu=name,{amount}", "--format=csv,noheader,nounits", *options]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout.splitlines()
        return [(name, float(memory) * 2**20) for name, _, memory in (line.rpartition(",") for line in lines)]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
