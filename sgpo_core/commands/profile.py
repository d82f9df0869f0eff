"""`sgpo profile`: sample every problem, and write the difficulty table."""

from argparse import Namespace
from typing import Any

from sgpo_core.commands.arguments import Launch, add_recipe, launch
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.run import summarise
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.pipeline.run import up_to_profile

add_arguments = add_recipe


def main(arguments: Namespace) -> Launch:
    return launch(arguments, "profile")


def profile(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "profile", only="profile") as (setup, cache):
        check_before_work(setup, cache, trains=False)
        up_to_profile(setup, cache)
        return summarise(session, setup, cache)
