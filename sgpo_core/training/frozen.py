"""The models that a learner runs but does not train: the KL term's reference, and the teacher."""

from collections.abc import Sequence

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from sgpo_core.cost.work import Work
from sgpo_core.modeling.model import ModelSpec, is_packed, load_model, mapped_model
from sgpo_core.training.groups import Lesson
from sgpo_core.training.packing import Example, micro_batches
from sgpo_core.training.policy import Policy
from sgpo_core.training.recomputation import layers_of


def frozen_policy(spec: ModelSpec, temperature: float, ranks: int) -> Policy:
    """Each rank keeps a share of it, and a pass gathers one layer at a time. So all ranks must make every pass."""
    if ranks == 1:
        return Policy(load_model(spec), temperature).requires_grad_(False)
    policy = Policy(mapped_model(spec), temperature).requires_grad_(False)
    mesh = init_device_mesh(torch.device(spec.device).type, (ranks,))
    for part in (*layers_of(policy), policy):
        for parameter in part.parameters():
            if parameter.dtype != spec.dtype:
                parameter.data = parameter.data.to(spec.dtype)
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    for method in ("find_logit_rule", "lessons"):
        register_fsdp_forward_method(policy, method)
    return policy


def lessons_of(
    teacher: Policy, examples: Sequence[Example], budget: int, rank: int, ranks: int
) -> tuple[list[Lesson], Work]:
    """With the work of all ranks, which divide the examples among them."""
    places = {id(example): place for place, example in enumerate(examples)}
    found, work = dict[int | None, Lesson](), Work()
    for batch in micro_batches(examples, budget, ranks, not is_packed(teacher.model))[rank::ranks]:
        found |= zip((places.get(id(own)) for own in batch), teacher.lessons(batch, teacher.model.device), strict=True)
        work += teacher.work
    shares = [(found, work)] * ranks
    if ranks > 1:
        distributed.all_gather_object(shares, (found, work))
    everyones = {place: own for share, _ in shares for place, own in share.items()}
    return [everyones[place] for place in range(len(examples))], sum((own for _, own in shares), Work())
