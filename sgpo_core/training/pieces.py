"""How DeepSpeed's tensor and expert parallelism divide a plain model's parameters, and how to put them together."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

_COLUMNS = r".*\.(q|k|v|gate|up)_proj\.weight$"
_ROWS = r".*\.(o|down)_proj\.weight$"
# Each rank applies these to its own heads only.
_HEAD_NORMS = r".*\.(q|k)_norm\.weight$"
TENSOR_PLAN: dict[str, Any] = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [_COLUMNS], "partition_type": "column"},
        {"patterns": [_ROWS], "partition_type": "row"},
        {"patterns": [_HEAD_NORMS], "partition_type": "skip", "grad_allreduce": True},
    ],
}
"""The embeddings and the head stay whole, since the head's logits are computed in chunks."""

_EXPERT_PARTS = {
    ".experts.gate_up_proj": (".experts.w1", ".experts.w3"),
    ".experts.down_proj": (".experts.w2",),
    ".mlp.gate.weight": (".mlp.router.gate.weight",),
}


@dataclass(frozen=True)
class Pieces:
    """What one rank holds of a parameter."""

    parts: list[nn.Parameter]
    """The parameter has them side by side, along its second axis."""
    axis: int | None = None
    """The one that the group's ranks divide, if they do."""
    group: distributed.ProcessGroup | None = None

    def whole(self, read: Callable[[nn.Parameter], Tensor]) -> Tensor:
        own = torch.cat([read(part) for part in self.parts], 1) if len(self.parts) > 1 else read(self.parts[0])
        if self.axis is None or self.group is None:
            return own
        everyones = [torch.empty_like(own, memory_format=torch.contiguous_format) for _ in range(self.group.size())]
        distributed.all_gather(everyones, own.contiguous(), self.group)
        return torch.cat(everyones, self.axis)

    def divided(self, value: Tensor) -> Iterator[tuple[nn.Parameter, Tensor]]:
        if self.axis is not None and self.group is not None:
            value = value.chunk(self.group.size(), self.axis)[self.group.rank()]
        return zip(self.parts, value.chunk(len(self.parts), 1) if len(self.parts) > 1 else [value], strict=True)


def find_pieces(name: str, shape: torch.Size, held: Mapping[str, nn.Parameter], group: Any) -> Pieces:
    """Of the parameter that had this name and shape before DeepSpeed divided the model."""
    names = [name]
    for plain, parts in _EXPERT_PARTS.items():
        if name not in held and name.endswith(plain):
            names = [name.removesuffix(plain) + part for part in parts]
    own = getattr(held[names[0]], "ds_shape", held[names[0]].shape)
    axis = next((axis for axis, size in enumerate(shape) if own[axis] != size), None)
    return Pieces([held[each] for each in names], axis, group)
