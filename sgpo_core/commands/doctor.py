"""`sgpo doctor`: check a machine, a model and data for a recipe, before hours are spent on them."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from sgpo_core.commands.arguments import Output, add_recipe
from sgpo_core.commands.checks import check_rewards, check_teacher, check_training, sandboxed
from sgpo_core.commands.estimate import brief_estimate
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.estimate.display import time_range
from sgpo_core.pipeline.disk import require_disk_for_run
from sgpo_core.pipeline.preflight import check_before_loading
from sgpo_core.pipeline.reading import read_benchmarks, read_problems
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.smoke import smoke_test
from sgpo_core.pipeline.trial import one_episode
from sgpo_core.report.tables import Table
from sgpo_core.report.trackers import require_trackers
from sgpo_core.rewards.code.sandbox import require_sandbox
from sgpo_core.stages.cache import Cache
from sgpo_core.store.store import Store

_SHOWN_VERSIONS = ("torch", "transformers", "prefect", "vllm", "deepspeed", "peft")


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--smoke", action="store_true", help="also run two real steps, a sync and a resume")


def main(arguments: Namespace) -> Output:
    session = Session.in_terminal(arguments)
    checks = list(examine(session, session.settings(arguments.overrides), arguments.smoke))
    return {"ok": all(check["ok"] for check in checks), "checks": checks}, [checks_table(checks)]


def checks_table(checks: list[dict[str, Any]]) -> Table:
    rows = [(check["check"], "ok" if check["ok"] else "FAILED", check["detail"]) for check in checks]
    return Table("Checks", ("check", "", "detail"), rows)


def examine(session: Session, settings: Settings, smoke: bool = False) -> Iterator[dict[str, Any]]:
    """One result for each check. It works in a folder of its own beside the store's artifacts, and removes it."""
    store, has_episodes = session.store, settings.environment.has_episodes
    existing = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    with (
        session.in_scratch_store(existing if writable else None) as scratch,
        scratch.opened(settings, "doctor", resumable=False) as (setup, cache),
    ):
        # The weights are downloaded last, once the host has passed.
        checks: list[tuple[str, tuple[str, ...], Callable[[], str]]] = [
            ("versions", (), _versions),
            ("devices", (), lambda: str(cache.workers.group.choose())),
            ("model", (), lambda: _model(setup, cache)),
            *([("sandbox", (), lambda: _sandbox(settings))] if sandboxed(settings) else []),
            ("verifier", (), lambda: _verifier(setup, cache)),
            ("disk", ("model",), lambda: _disk(setup, cache, existing, writable)),
            ("data", ("model", "verifier"), lambda: _data(setup, cache)),
            ("memory", ("data", "devices"), lambda: _memory(setup, store)),
            ("weights", ("model", "devices", "disk"), lambda: f"they are whole, in {setup.model.with_weights()}"),
            *([("episode", ("weights", "data"), lambda: one_episode(setup, cache))] if has_episodes else []),
            *([("smoke", ("weights", "data"), lambda: smoke_test(setup, cache))] if smoke else []),
        ]
        failed: list[str] = []
        for name, needs, check in checks:
            try:
                if blocking := [need for need in needs if need in failed]:
                    raise SgpoError(f"not checked, since the {blocking[0]} check failed")
                yield {"check": name, "ok": True, "detail": check()}
            except SgpoError as error:
                failed.append(name)
                yield {"check": name, "ok": False, "detail": str(error)}


def _versions() -> str:
    installed = {}
    for requirement in map(Requirement, requires("sgpo") or ()):
        try:
            installed[requirement.name] = found = version(requirement.name)
        except PackageNotFoundError:
            if requirement.marker is None:
                raise SgpoError(f"{requirement.name} is not installed") from None
            continue
        if not requirement.specifier.contains(found, prereleases=True):
            raise SgpoError(f"{requirement.name} is {found}, and sgpo needs {requirement.specifier}")
    return ", ".join(f"{name} {installed[name]}" for name in _SHOWN_VERSIONS if name in installed)


def _model(setup: Setup, cache: Cache) -> str:
    check_before_loading(setup, cache.events.say)
    return f"{setup.model.name}: {setup.model.shape.parameters:,} parameters, a context of {setup.model.context}"


def _sandbox(settings: Settings) -> str:
    routes = sorted({require_sandbox(verifier) for verifier in sandboxed(settings)})
    if all(verifier.sandbox.isolate for verifier in sandboxed(settings)):
        return f"a trial program reached neither our files nor the network, under {' and '.join(routes)}"
    return "programs run with no isolation, since reward.sandbox.isolate is false"


def _verifier(setup: Setup, cache: Cache) -> str:
    settings = setup.settings
    check_rewards(setup, cache, trains=True)
    require_trackers(settings.log)
    check_training(setup, cache)
    check_teacher(setup)
    verifiers = (setup.verifier(source).settings.verifier for source in settings.data.train_sources())
    return ", ".join(dict.fromkeys([*verifiers, *(added.function for added in settings.reward.functions)]))


def _data(setup: Setup, cache: Cache) -> str:
    sets = {"training": read_problems(setup, cache)} | read_benchmarks(setup, cache)
    return "; ".join(
        f"{name}: {len(own.frame):,} problems of {sum(part.made.facts['read'] for part in own.parts):,} rows"
        for name, own in sets.items()
    )


def _disk(setup: Setup, cache: Cache, folder: Path, writable: bool) -> str:
    if not writable:
        raise InputError(f"cannot write to {folder}")
    needed = require_disk_for_run(setup, cache.shelf)
    return f"{cache.shelf.store.free_space / 1e9:,.0f} GB free; the whole run takes {needed / 1e9:.3g} GB at its peak"


def _memory(setup: Setup, store: Store) -> str:
    estimate = brief_estimate(setup.settings, store, setup.files)
    peak = f"an estimated peak of {estimate['peak_memory'] / 1e9:.3g} GB on each device"
    if not estimate["fits"]:
        raise SgpoError(f"{peak} does not fit. `sgpo estimate` names the smallest change that would.")
    return f"{peak} fits; the run should take {time_range(estimate)}"
