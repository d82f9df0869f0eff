"""Checks a machine, a model and data for a recipe, before hours are spent on them."""

import os
import shutil
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from packaging.requirements import Requirement

from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.estimate import brief_estimate
from sgpo_core.commands.smoke import smoke_test
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.estimate.display import duration
from sgpo_core.rewards.code.sandbox import require_sandbox
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.preflight import check_before_loading
from sgpo_core.stages.states import state_bytes
from sgpo_core.stages.workspace import Events
from sgpo_core.store.store import Store

_SHOWN_VERSIONS = ("torch", "transformers", "prefect", "vllm", "deepspeed", "peft")


def examine(settings: Settings, store: Store, events: Events, smoke: bool) -> Iterator[dict[str, Any]]:
    """One result for each check. It works in a folder of its own beside the store's artifacts, and removes it."""
    existing = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    with TemporaryDirectory(prefix=".sgpo-doctor-", dir=existing if writable else None) as scratch:
        pipeline = Pipeline(settings, Store(Path(scratch)), events)
        with pipeline.workspace.opened("doctor"):
            checks: list[tuple[str, tuple[str, ...], Callable[[], str]]] = [
                ("versions", (), _versions),
                ("devices", (), lambda: str(pipeline.workspace.workers.choose())),
                ("model", (), lambda: _model(pipeline)),
                *([("sandbox", (), lambda: _sandbox(settings))] if _sandboxed(settings) else []),
                ("verifier", (), lambda: _verifier(pipeline)),
                ("data", ("model", "verifier"), lambda: _data(pipeline)),
                ("memory", ("data", "devices"), lambda: _memory(settings, store)),
                ("disk", ("model",), lambda: _disk(pipeline, existing, writable)),
            ]
            if smoke:
                checks.append(("smoke", ("devices", "data", "disk"), lambda: smoke_test(pipeline)))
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


def _model(pipeline: Pipeline) -> str:
    check_before_loading(pipeline.settings, pipeline.workspace.files, pipeline.workspace.events.say)
    (model := pipeline.specs.model).with_weights()
    return f"{model.name}: {model.shape.parameters:,} parameters, a context of {model.context}"


def _sandboxed(settings: Settings) -> list[VerifierSettings]:
    verifiers = map(settings.verifier_for, (*settings.data.train_sources(), *settings.data.eval_sources()))
    tool = [settings.reward.verifier_only()] if "python" in settings.environment.tools else []
    return [*(verifier for verifier in dict.fromkeys(verifiers) if verifier.verifier == "code"), *tool]


def _sandbox(settings: Settings) -> str:
    for verifier in (verifiers := _sandboxed(settings)):
        require_sandbox(verifier)
    if all(verifier.sandbox.isolate for verifier in verifiers):
        return "a trial program ran, and reached neither our files nor the network"
    return "programs run with no isolation, since reward.sandbox.isolate is false"


def _verifier(pipeline: Pipeline) -> str:
    check_before_work(pipeline, trains=True)
    settings = pipeline.settings
    verifiers = (pipeline.specs.verifier(source).settings.verifier for source in settings.data.train_sources())
    return ", ".join(dict.fromkeys([*verifiers, *(added.function for added in settings.reward.functions)]))


def _data(pipeline: Pipeline) -> str:
    sets = {"training": pipeline.problems()} | pipeline.read_benchmarks()
    return "; ".join(
        f"{name}: {len(problems.frame):,} problems of {sum(part.facts['read'] for part in problems.parts):,} rows"
        for name, problems in sets.items()
    )


def _disk(pipeline: Pipeline, folder: Path, writable: bool) -> str:
    if not writable:
        raise InputError(f"cannot write to {folder}")
    needed = 2 * state_bytes(pipeline.specs.model, bool(pipeline.settings.train.lora_rank))
    pipeline.workspace.store.require_space(needed, "Training")
    free = shutil.disk_usage(folder).free
    return f"{free / 1e9:,.0f} GB free; two training states take {needed / 1e9:.3g} GB"


def _memory(settings: Settings, store: Store) -> str:
    estimate = brief_estimate(settings, store)
    peak = f"an estimated peak of {estimate['peak_memory'] / 1e9:.3g} GB on each device"
    if not estimate["fits"]:
        raise SgpoError(f"{peak} does not fit. `sgpo estimate` names the smallest change that would.")
    return f"{peak} fits; the run should take about {duration(estimate['seconds'])}"
