"""`sgpo export`: write a run's model, adapter, table or plan for use elsewhere, or a run for a colleague."""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from sgpo_core.commands.arguments import Output, add_checkpoint, add_recipe, require_recipe_or_run
from sgpo_core.commands.session import Session, stored_run
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import InputError
from sgpo_core.pipeline.run import up_to_plan, up_to_profile, up_to_scores, up_to_training
from sgpo_core.pipeline.setup import Setup
from sgpo_core.results.bundle import write_bundle
from sgpo_core.results.model_files import write_weights
from sgpo_core.results.results import Results
from sgpo_core.results.row_files import FORMATS, write_rows
from sgpo_core.stages.cache import Cache, NotCached
from sgpo_core.store.store import Store

_WEIGHTS, _ROWS, _BUNDLES = ("model", "adapter"), ("table", "plan"), ("run", "profile")


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser, or_run=True)
    add_checkpoint(parser)
    option = parser.add_argument
    option("--what", choices=(*_WEIGHTS, *_ROWS, *_BUNDLES), default="model", help="what to write (model)")
    option("--dtype", choices=("float32", "bfloat16"), help="of a model (that in which it was scored)")
    option("--to", type=Path, metavar="PATH", help="a new folder, or a .parquet, .jsonl or .csv file")
    option("--push", metavar="OWNER/NAME", help="a new or empty repository on the hub; a new one is private")


def main(arguments: Namespace) -> Output:
    require_recipe_or_run(arguments)
    what, session = arguments.what, Session.in_terminal(arguments)
    if not (arguments.to or arguments.push):
        raise InputError("Say where it goes, with --to PATH or --push OWNER/NAME.")
    if arguments.push and what not in _WEIGHTS:
        raise InputError("--push applies only to a model or an adapter.")
    if arguments.run:
        opened = stored_run(arguments).opened("export")
    else:
        titled = replace(session, title=title_of(arguments.recipe, arguments.overrides))
        opened = cached_run(titled, session.settings(arguments.overrides), what)
    write = partial(export, opened, what, checkpoint=arguments.checkpoint, dtype=arguments.dtype)
    result = _pushed(write, arguments.push, arguments.to, session.store) if arguments.push else write(arguments.to)
    written = f"{what} of step {result['step']}, in {result['dtype']}," if what in _WEIGHTS else what
    return result, [f"Wrote the {written} to {result[place]}" for place in ("path", "url") if result.get(place)]


def _pushed(write: Callable[[Path], dict[str, Any]], name: str, target: Path | None, store: Store) -> dict[str, Any]:
    """The hub is asked first, since writing a large model takes minutes."""
    from sgpo_core.results.hub import prepare_repository, push

    store.require_existing()
    url = prepare_repository(name)
    with TemporaryDirectory(prefix=".sgpo-push-", dir=store.root) as scratch:
        result = write(folder := target or Path(scratch, "model"))
        push(folder, name)
    return result | {"url": url, "path": result["path"] if target else None}


@contextmanager
def cached_run(session: Session, settings: Settings, what: str) -> Iterator[Results]:
    """As far as this export needs it. A model is exported with whatever scores it has."""
    # No step is then due, but one whose weights and scores are stored is still found.
    looking = settings.model_copy(
        update={"eval": settings.eval.model_copy(update={"every": settings.eval.every or sys.maxsize})}
    )
    with session.opened(looking, "export", only="report", resumable=False) as (setup, cache):
        try:
            {"table": _up_to_table, "profile": _up_to_table, "plan": up_to_plan}.get(what, up_to_scores)(setup, cache)
        except NotCached as lack:
            if lack.missing.role.part != "evaluate":
                raise
        yield session.results(replace(setup, settings=settings), cache)


def _up_to_table(setup: Setup, cache: Cache) -> None:
    """A profile of every problem comes before the table that training left."""
    try:
        up_to_profile(setup, cache)
    except NotCached:
        if not setup.strategy.keeps_table:
            raise
        up_to_training(setup, cache)


def export(
    opened: AbstractContextManager[Results], what: str, target: Path, checkpoint: str = "last", dtype: str | None = None
) -> dict[str, Any]:
    """The target appears whole, or not at all."""
    if checkpoint != "last" and what not in _WEIGHTS:
        raise InputError("--checkpoint applies only to a model or an adapter.")
    if dtype and what != "model":
        raise InputError("--dtype applies only to a model.")
    is_folder, facts = what not in _ROWS, {}
    if not is_folder and target.suffix.lower() not in FORMATS:
        raise InputError(f"A {what} is written as .parquet, .jsonl or .csv, and not as {target.suffix}.")
    _require_free(target, is_folder)
    draft = target.absolute().with_name(f".{target.absolute().name}.{uuid4().hex}")
    with opened as run:
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}.") from None
        try:
            if what in _WEIGHTS:
                facts = write_weights(run, what, draft / "export", checkpoint, dtype)
            elif what in _ROWS:
                facts = write_rows(run, what, draft / "export", target.suffix.lower())
            else:
                write_bundle(run, draft / "export", only_profile=what == "profile")
            # Copying a large model takes minutes.
            _require_free(target, is_folder)
            (draft / "export").replace(target)
        finally:
            shutil.rmtree(draft)
    return {"what": what, "path": str(target.absolute()), **facts}


def _require_free(target: Path, is_folder: bool) -> None:
    if target.is_symlink() or (target.exists() and not (is_folder and target.is_dir() and not any(target.iterdir()))):
        raise InputError(f"{target} exists already. Give --to a new name.")
