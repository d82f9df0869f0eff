"""Measures the memory of the device that a model runs on."""

import resource
import sys

import torch


class GpuMemory:
    """In bytes. Only the driver knows what is free: torch still counts what a sleeping vLLM has given back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def total(self) -> int:
        return torch.cuda.mem_get_info(self._device)[1]

    def free(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    def in_tensors(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def most_in_tensors(self) -> int:
        """Since the last call."""
        most = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return most


def high_water_mark(device: torch.device) -> int:
    """On a GPU it is all that is in use, of which torch's share only grows until its cache is emptied."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
