"""`sgpo init`: check a first recipe as a run would, and write it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from sgpo_core.commands.arguments import Output
from sgpo_core.commands.estimate import require_runnable
from sgpo_core.commands.recipe_choices import Draft, choose_hardware, completed, described
from sgpo_core.commands.session import Session
from sgpo_core.config.load import builtin_recipes, with_overrides
from sgpo_core.config.recipe_text import recipe_text
from sgpo_core.errors import InputError
from sgpo_core.pipeline.setup import Setup
from sgpo_core.results.named_runs import model_folder, with_folders


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file")
    parser.add_argument("--model", help="a folder, a run or a hub name (one that suits this machine)")
    parser.add_argument("--to", type=Path, default=Path("recipe.toml"), metavar="FILE", help="(recipe.toml)")


def main(arguments: Namespace) -> Output:
    store = Session.in_terminal(arguments).store
    model = arguments.model and (model_folder(arguments.model, store) or arguments.model)
    result = write_recipe(arguments.file, arguments.to, model, with_folders(arguments.overrides, store))
    notes, steps = [f"Note: {note}" for note in result["notes"]], [f"  {command}" for command in result["next"]]
    return result, [result["text"], *notes, f"Wrote {result['recipe']}. To check it, see its cost and train:", *steps]


def write_recipe(file: str, target: Path, model: str | None = None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """It downloads no weights and stores nothing. The recipe is written only once a run's checks have passed."""
    target = target.expanduser()
    if target.exists() or target.is_symlink():
        raise _taken(target)
    draft = _start(file, model, overrides, elsewhere=target.parent.resolve() != Path.cwd())
    cluster, is_local = choose_hardware(draft)
    draft, read = completed(draft, cluster, is_local)

    settings = draft.settings()
    outline = require_runnable(Setup(settings), cluster, is_local, draft.notes)
    if too_long := len(read.problems) - len(outline.prompt_tokens(settings, settings.data.train_sources()[0], read)):
        draft.notes.append(f"{too_long:,} prompts leave an answer too little room, so a run drops them.")

    recipe = f"./{target}" if str(target) in builtin_recipes() or str(target).startswith("-") else str(target)
    hardware = described(cluster)
    heading = f"A first recipe for {len(read.problems):,} problems on {hardware}. docs/settings.md has all settings."
    _create(target, text := recipe_text(draft.values(), {key: why for key, (_, why) in draft.chosen.items()}, heading))
    return {
        "recipe": str(target),
        "problems": len(read.problems),
        "verifier": settings.reward.verifier,
        "model": settings.model,
        "hardware": hardware,
        "notes": list(dict.fromkeys(draft.notes)),
        "text": text,
        "next": [f"sgpo {command} {quote(recipe)}" for command in ("doctor", "estimate", "run")],
    }


def _start(file: str, model: str | None, overrides: Sequence[str], elsewhere: bool) -> Draft:
    def located(name: str) -> str:
        """A run looks for files in its working folder, which may well be the recipe's."""
        return str(Path(name).absolute()) if elsewhere and name and Path(name).exists() else name

    draft = Draft(with_overrides({}, overrides))
    # Bad settings fail here, before a large file is read.
    draft.settings()
    if draft.is_given("data.train"):
        raise InputError(f"The problems are those of {file}, so leave out --set data.train.")
    if model is not None and draft.given.get("model", model) != model:
        raise InputError("--model and --set model name two models. Give one of them.")
    if (model := draft.given.get("model", model)) is not None:
        draft.given["model"] = located(model)
    draft.choose("data.train", located(file))
    return draft


def _create(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if target.exists() and isinstance(error, FileExistsError):
            raise _taken(target) from None
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None


def _taken(target: Path) -> InputError:
    return InputError(f"{target} exists already, and is never overwritten. Name another file with --to.")
