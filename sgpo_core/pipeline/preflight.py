"""Checks that cost little, and would otherwise fail only after hours of profiling."""

from collections.abc import Callable

from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.config.parallelism import Divisible
from sgpo_core.engines.host import require
from sgpo_core.errors import InputError
from sgpo_core.pipeline.setup import Setup


def check_before_training(setup: Setup) -> None:
    settings = setup.settings
    for name, rank in (("train", settings.train.lora_rank), ("sft", settings.sft.lora_rank)):
        if rank:
            require("peft", f"{name}.lora_rank")
    if (degrees := settings.resources.degrees).used:
        adapters = bool(settings.train.lora_rank or settings.sft.lora_rank)
        model = Divisible.of(setup.model.config)
        if obstacle := model._replace(adapters=adapters, separate_critic=bool(settings.train.critic)).obstacle(degrees):
            raise InputError(f"{obstacle}.")
    if judge := setup.other_model(settings.reward.model):
        classifies = any(name.endswith("ForSequenceClassification") for name in judge.config.get("architectures") or ())
        if not classifies or len(judge.config.get("id2label") or ()) > 2:
            raise InputError(f"reward.model = {judge.name} is not a sequence classifier with one or two labels.")
        if judge.context and judge.context <= settings.sampling.max_tokens:
            raise InputError(
                f"reward.model = {judge.name} reads {judge.context} tokens, which leaves no room for a problem beside "
                f"sampling.max_tokens = {settings.sampling.max_tokens}."
            )


def check_before_loading(setup: Setup, say: Callable[[str], None]) -> None:
    """These need the tokenizer or the hardware, so a cached run skips them."""
    settings, model, split = setup.settings, setup.model, setup.settings.resources.tensor_parallel
    model.stop_ids(settings.sampling.stop)
    if split and (heads := model.kv_heads) % split:
        raise InputError(f"resources.tensor_parallel = {split} must divide the model's {heads} key and value heads.")
    if critic := setup.other_model(settings.train.critic):
        if critic.tokenizer.get_vocab() != model.tokenizer.get_vocab():
            raise InputError(f"train.critic = {critic.name} has another tokenizer than {model.name}.")
        if obstacle := packing_obstacle(critic.config):
            raise InputError(f"train.critic = {critic.name} cannot be a critic: {obstacle}.")
    if obstacle := packing_obstacle(model.config):
        say(f"This model takes the plain, padded path, which is slower: {obstacle}.")
