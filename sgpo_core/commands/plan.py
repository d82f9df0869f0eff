"""`sgpo plan`: filter and bucket the profiled problems."""

from argparse import ArgumentParser, Namespace
from typing import Any

from sgpo_core.commands.arguments import Launch, Output, add_recipe, launch
from sgpo_core.commands.checks import check_rewards
from sgpo_core.commands.run import summarise
from sgpo_core.commands.session import Session
from sgpo_core.commands.terminal import shown_result
from sgpo_core.config.settings import Settings
from sgpo_core.pipeline.profiling import make_plan
from sgpo_core.pipeline.run import up_to_plan


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--table", metavar="FILE", help="plan from a table of problem_id, successes, samples")


def main(arguments: Namespace) -> Output | Launch:
    if not arguments.table:
        return launch(arguments, "plan")
    # A second's work needs no server.
    session = Session.in_terminal(arguments)
    result = plan(session, session.settings(arguments.overrides), arguments.table)
    return result, shown_result(result)


def plan(session: Session, settings: Settings, table: str | None = None) -> dict[str, Any]:
    """A `table` is planned from as plan.table is, but its problems need not be the recipe's."""
    if table:
        settings = settings.model_copy(update={"plan": settings.plan.model_copy(update={"table": table})})
    with session.opened(settings, "plan", only="plan") as (setup, cache):
        if table:
            make_plan(setup, cache, None, None)
        else:
            check_rewards(setup, cache, trains=False)
            up_to_plan(setup, cache)
        return summarise(session, setup, cache)
