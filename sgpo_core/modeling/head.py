"""How a model turns its last hidden states into logits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sgpo_core.modeling.model import output_head


@dataclass(frozen=True)
class LogitRule:
    """The logits are the output head's products times `scale`, and then `cap * tanh(x / cap)` if there is a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, products: Tensor) -> Tensor:
        scaled = products * self.scale
        return self.cap * (scaled / self.cap).tanh() if self.cap else scaled


@torch.no_grad()
def logit_rule(model: PreTrainedModel) -> LogitRule | None:
    """Read off the model's own forward pass, since each family has its own settings for it. None if no rule fits."""
    head, tokens = output_head(model), torch.arange(2, device=model.device)[None]
    products = torch.linspace(-100, 100, head.out_features, device=model.device).repeat(1, 2, 1)
    small, huge = 2.0**-20, 2.0**60
    products[0, 0, :2] = torch.tensor([small, huge])
    inputs: list[Tensor] = []

    def replace_products(_: object, arguments: tuple[Tensor], __: Tensor) -> Tensor:
        inputs.extend(arguments)
        return products.clone()

    with head.register_forward_hook(replace_products):
        logits = model(input_ids=tokens, use_cache=False).logits
    hidden = getattr(model.base_model(input_ids=tokens, use_cache=False), "last_hidden_state", None)
    if hidden is None or [each.shape for each in inputs] != [hidden.shape] or logits.shape != products.shape:
        return None
    # Not exactly equal, since a GPU may sum its experts' outputs in any order.
    if (inputs[0] - hidden).norm() > 0.02 * hidden.norm():
        return None
    near_zero, largest = logits[0, 0, :2].tolist()
    rule = LogitRule(near_zero / small, largest if largest < huge**0.5 else None)
    return rule if torch.allclose(rule(products), logits.float(), atol=1e-5) else None
