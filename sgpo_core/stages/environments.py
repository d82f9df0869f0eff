"""The environment in which a set of problems is played."""

from copy import deepcopy
from functools import lru_cache
from typing import Any

from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.environment import Episodes
from sgpo_core.rl.environment import Environment, OneAnswer
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.subset import Problems


def environment_for(grading: Grading, stop: tuple[str, ...], *sets: Problems) -> Environment:
    """The sets have the same controllers."""
    stages = [stage for problems in sets for stage in problems.sources.values()]
    model, spec = stages[0].model, stages[0].environment
    if not sets[0].environment():
        return OneAnswer(model.tokenizer, grading.submit)
    tokenizer, stop_ids = _own_tokenizer(model), model.stop_ids(stop)
    chats = {own.name: ChatFormat(tokenizer, spec.schemas, own.needs.prompt.template_args, stop_ids) for own in stages}
    controllers = [spec.controller(named) for named in sets[0].controllers or ["direct"]]
    return Episodes(spec, controllers, chats, stages[0].max_prompt_tokens, grading.submit)


@lru_cache(maxsize=1)
def _own_tokenizer(model: ModelSource) -> Any:
    """Episodes use it on their own thread, and a fast tokenizer cannot be shared between two."""
    return deepcopy(model.tokenizer)
