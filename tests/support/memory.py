"""A stand-in for a GPU's memory, which really counts the tensors that are made on the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CountedMemory(TorchDispatchMode):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.peak = capacity, 0
        self._sizes, self._held, self._most = {}, 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self._most, self.peak = max(self._most, self._held), max(self.peak, self._held)
        return result

    def total(self):
        return self.capacity

    def free(self):
        return self.capacity - self._held

    def in_tensors(self):
        return self._held

    def most_in_tensors(self):
        most, self._most = self._most, self._held
        return most

    def _release(self, key):
        self._held -= self._sizes.pop(key)
