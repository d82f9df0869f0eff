"""Counts what would make the host wait for a GPU."""

from torch import Tensor
from torch.overrides import TorchFunctionMode

_BLOCKING = (Tensor.cpu, Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__bool__)


class ReadBacks(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in _BLOCKING
        return function(*args, **kwargs or {})
