"""`sgpo train`: train on the plan, phase by phase."""

from argparse import Namespace
from typing import Any

from sgpo_core.commands.arguments import Launch, add_recipe, launch
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.run import summarise
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.pipeline.run import up_to_training

add_arguments = add_recipe


def main(arguments: Namespace) -> Launch:
    return launch(arguments, "train")


def train(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "train", only="train", trains=True) as (setup, cache):
        check_before_work(setup, cache, trains=True)
        up_to_training(setup, cache)
        return summarise(session, setup, cache)
