"""Fuses a model's element-wise operators with torch.compile.

Only leaves are compiled, from the family's own code. The linear layers stay module calls, so LoRA and DeepSpeed's
hooks work as they do without it, and all layers share a few small graphs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgpo_core.modeling.model import is_packed, text_body

_GATED_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")
_ROTARY = "apply_rotary_pos_emb"


@contextmanager
def fused(model: PreTrainedModel) -> Iterator[None]:
    """It has to span the backward pass too, which may run checkpointed layers again."""
    body = text_body(model)
    # A norm has a graph for each rank of input, type and gradient mode.
    with torch._dynamo.config.patch(recompile_limit=64), ExitStack() as stack:
        # Only the packed families' layers are known to have the form that is assumed here.
        for module in body.modules() if is_packed(model) else ():
            if type(module).__name__.endswith("RMSNorm"):
                stack.enter_context(patch.object(module, "forward", partial(_compiled(type(module).forward), module)))
            elif all(isinstance(getattr(module, part, None), nn.Module) for part in _GATED_PARTS):
                stack.enter_context(patch.object(module, "forward", partial(_feed_forward, module)))
        if is_packed(model) and hasattr(family := sys.modules[type(body).__module__], _ROTARY):
            stack.enter_context(patch.object(family, _ROTARY, _compiled(getattr(family, _ROTARY))))
        yield


def _feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    output: Tensor = layer.down_proj(
        _compiled(_gated)(layer.act_fn.forward, layer.gate_proj(hidden), layer.up_proj(hidden))
    )
    return output


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Every micro-batch has another number of tokens.
    return torch.compile(function, dynamic=True)
