"""The arguments that several commands share, and the two things that a command may return."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgpo_core.commands.terminal import Shown, shown_result
from sgpo_core.config.load import builtin_recipes, holds_secret, load_settings
from sgpo_core.errors import InputError

Output = tuple[dict[str, Any], Iterable[Shown]]
"""The `--json` object, and what the terminal shows in its place."""


@dataclass(frozen=True)
class Launch:
    """Asks for the command's work to be done in a Prefect flow, which gets its recipe, store and overrides too."""

    deployment: str
    parameters: dict[str, Any] = field(default_factory=dict)
    show: Callable[[dict[str, Any]], Iterable[Shown]] = shown_result
    if_cached: Callable[[], dict[str, Any] | None] = lambda: None
    """Gives the result if there is no work to do, which is then not worth starting a Prefect server for."""

    def __post_init__(self) -> None:
        for name, given in self.parameters.items():
            if any(holds_secret(str(own)) for own in (given if isinstance(given, list) else [given])):
                raise InputError(
                    f"What was given for `{name}` holds a key, a token or a password, which Prefect would save. "
                    "Instead, set it in the environment, as HF_TOKEN for a model."
                )


def launch(arguments: Namespace, deployment: str, **parameters: Any) -> Launch:
    """Bad settings fail here, before a server starts or Prefect saves them."""
    load_settings(arguments.recipe, arguments.overrides)
    return Launch(deployment, parameters)


def add_common(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE", help="change a setting")
    option("--store", type=Path, default=Path("artifacts"), metavar="DIR", help="the artifacts' folder (artifacts)")
    option("--json", action="store_true", help="print one JSON object, and nothing else")


def add_recipe(parser: ArgumentParser, or_run: bool = False) -> None:
    parser.add_argument("recipe", nargs="?", help="a built-in name or a TOML file (demo)")
    if or_run:
        parser.add_argument("--run", help="a finished run's name or id, in place of its recipe")


def is_recipe(name: str) -> bool:
    """For the commands that also take a file of rows."""
    return name.lower().endswith(".toml") or (name in builtin_recipes() and not Path(name).exists())


def add_checkpoint(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", choices=("last", "best"), default="last", help="best by held-out score (last)")


def require_recipe_or_run(arguments: Namespace) -> None:
    if (named := arguments.recipe) and arguments.run:
        raise InputError("Give either a recipe or --run, since a run has its own settings.")
    if named and named not in (recipes := builtin_recipes()) and not Path(named).expanduser().exists():
        raise InputError(
            f"There is no recipe {named!r}. Give a TOML file, a run after --run, or one of: {', '.join(recipes)}."
        )


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def count_or_zero(text: str) -> int:
    if int(text) < 0:
        raise ArgumentTypeError("must be at least 0")
    return int(text)
