"""The workers for a run's settings."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import Demands
from sgpo_core.engines.layout import Base
from sgpo_core.pipeline.preflight import check_before_loading
from sgpo_core.pipeline.setup import Setup
from sgpo_core.stages.log import Events
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.workers import Workers


@contextmanager
def working(setup: Setup, shelf: Shelf, events: Events, shared: WorkerGroup | None = None) -> Iterator[Workers]:
    """Runs that follow one another may share a group, which its owner then closes."""
    resources = setup.settings.resources
    group = shared or WorkerGroup(resources, events.say, Demands.of(setup.settings.train))
    with ExitStack() as stack:
        stack.callback(group.end_run if shared else group.close)
        base = partial(_base, setup, events)
        yield stack.enter_context(closing(Workers(group, base, shelf, resources.grading_workers)))


def _base(setup: Setup, events: Events) -> Base:
    settings, model = setup.settings, setup.model
    check_before_loading(setup, events.say)
    context = max(
        model.prompt_room(tokens, "the answer limit", settings.data.max_prompt_tokens) + tokens
        for tokens in (settings.sampling.max_tokens, settings.eval_max_tokens)
    )
    # A server has its own copy of the weights, so sampling on one downloads none.
    folder = str(model.folder) if settings.resources.server else model.with_weights()
    lora_rank = max(settings.train.lora_rank or 0, settings.sft.lora_rank or 0) or None
    return Base(folder, context, settings.trust_remote_code, model.repository or "", lora_rank, model.kv_heads)
