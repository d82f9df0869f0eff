"""Brings a store that an earlier release wrote up to date. No other code knows that there were earlier releases.

Each step can be repeated, and the store's number is raised last, so a migration that was killed just starts again.
What it writes is spelled out here as format 2 has it, whatever the stages become later.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import polars as pl

from sgpo_core.config.data import WeightedSource
from sgpo_core.config.load import holds_secret
from sgpo_core.config.secrets import without_secrets
from sgpo_core.errors import InputError
from sgpo_core.store.artifact import FORMAT, Artifact, Manifest
from sgpo_core.store.digests import digest
from sgpo_core.store.files import write_atomically
from sgpo_core.store.ownership import RECORD, entries
from sgpo_core.store.records import is_running
from sgpo_core.store.store import Store
from sgpo_core.store.verdicts import judges

Json = dict[str, Any]

_PARTS = {"problems": "problems", "pairs": "problems", "overlap": "problems", "profile": "profile", "plan": "plan"}
_PARTS |= {"phase": "train", "evaluation": "evaluate", "answers": "distill", "merged": "merge", "report": "report"}
_STATES = ("weights", "optimizer", "checkpoint")
_REMOVED = {"plan": "profiled", "log": "wandb_entity", "resources": "server_retries", "merge": "problems"}
_ROLLOUTS = "rollouts.parquet"


def open_store(root: Path, say: Callable[[str], None] = lambda _: None) -> Store:
    store = Store(root, say)
    if store.format < FORMAT:
        with store.explaining_disk_errors():
            store.create()
            with store.lock("claims"):
                if Store(root).format < FORMAT:
                    say(f"Bringing the store {store.root} up to format {FORMAT}. Earlier releases cannot read that.")
                    _from_format_1(store)
                store.mark_up_to_date()
    return store


def _from_format_1(store: Store) -> None:
    files = entries(store.root / "runs", RECORD)
    if running := [file.stem for file in files if is_running(store, file.stem)]:
        raise InputError(f"The run {running[0]} of an earlier release is using {store.root}. Let it end, or stop it.")
    old_shards = [shard for shard in store.listing("shard") if shard.manifest.format == 1]
    shards = {shard.name: new for shard in old_shards if (new := _copy_shard(store, shard))}
    for artifact in store.listing("samples", "phase", "problems", "profile", "evaluation", *_STATES):
        if artifact.manifest.format == 1:
            _rewrite(store, artifact)
    for file in files:
        try:
            record = json.loads(file.read_bytes())
            upgraded = record if "trains" in record else _record(store, record, shards)
        except (ValueError, KeyError, TypeError):
            continue  # `verify` names it, and `gc` removes nothing while it is there.
        write_atomically(file, json.dumps(upgraded, indent=1))
    for name in shards:
        store.remove(*name.split("/"))


def _family(samples: Manifest) -> str:
    """Of the shards that were drawn this way."""
    settings = samples.settings
    [purpose] = settings.keys() & {"profile", "evaluate", "distill"}
    sampling = {"purpose": purpose, **settings[purpose]}
    sampling |= {name: settings[name] for name in ("stop", "resources") if settings.get(name)}
    episodes = {name: settings[name] for name in ("environment", "max_prompt_tokens") if name in settings}
    return digest(["shard", 2, 0, samples.inputs["policy"], sampling, episodes])


def _copy_shard(store: Store, old: Artifact) -> str | None:
    """Returns its new name. A damaged one stays as it is."""
    if not store.find("shard", old.key):
        return None
    manifest, facts = old.manifest, old.facts
    devices = max(1, round(facts["cost"]["device_seconds"] / manifest.seconds)) if manifest.seconds else 1
    own = {"samples": facts["cost"]["rollouts"], "devices": devices, "failed": {}, "mends": False}
    key = f"{_family(manifest)}-{old.key.partition('-')[2]}"
    changes = {"format": 2, "key": key, "facts": facts | own}
    with _draft(store) as draft:
        shutil.copyfile(old.path / "samples.parquet", draft / "samples.parquet")
        # Its age says which of two shards with the same problem counts.
        copy = store.publish(draft, manifest.model_copy(update=changes))
    copy.manifest.model_copy(update={"created": manifest.created}).write(copy.path)
    return copy.name


def _rewrite(store: Store, artifact: Artifact) -> None:
    manifest = artifact.manifest
    settings, inputs, facts = without_secrets(manifest.settings), manifest.inputs, manifest.facts
    if manifest.kind == "samples":
        shards = sorted(store.listing("shard", prefix=_family(manifest)), key=lambda shard: shard.manifest.created)
        facts = facts | {"shards": [shard.key for shard in shards]}
    if manifest.kind == "problems":
        inputs = inputs | {"data": digest(inputs["data"])}
    if manifest.kind == "phase" and (reward := settings.get("reward")):
        verifiers = reward if "verifier" in reward else [own for own in reward.values() if isinstance(own, dict)]
        settings = settings | {"problems": {"verifier": verifiers}}
        _move_rollouts(store, artifact)
    changes = {"format": 2, "settings": settings, "inputs": inputs, "facts": facts}
    manifest.model_copy(update=changes).write(artifact.path)


def _move_rollouts(store: Store, phase: Artifact) -> None:
    """A phase's record had a few of its own, which are all that the first release kept."""
    if store.keys("rollouts", f"{phase.key}-") or not store.find("phase", phase.key):
        return
    if len(rows := pl.read_parquet(phase.path / _ROLLOUTS, glob=False)):
        lacking = {"index": pl.Int64, "verdict": pl.String, "answer": pl.String, "tokens": pl.Int64}
        key, facts = f"{phase.key}-{rows['step'][0]:08}", {"last_step": rows["step"][-1]}
        with _draft(store) as draft:
            rows.with_columns(**{name: pl.lit(None, kind) for name, kind in lacking.items()}).write_parquet(
                draft / _ROLLOUTS
            )
            own = Manifest(kind="rollouts", key=key, stage=phase.manifest.stage, parents=[phase.name], facts=facts)
            store.publish(draft, own)


def _record(store: Store, record: Json, shards: dict[str, str]) -> Json:
    settings, command = without_secrets(record["settings"]), record["command"]
    _unspell_defaults(settings)
    _forget_removed(settings)
    named = record.get("stages") or _stages_by_claims(store, record["claims"], settings)
    stages = _roles(store, named, settings)
    claims = {shards.get(claim, claim) for claim in record["claims"]}
    claims |= {f"rollouts/{name.partition('/')[2]}-" for name in named.values() if name.startswith("phase/")}
    if settings.get("reward", {}).get("judge", {}).get("url"):
        claims |= {f"verdicts/{judge.name}" for judge in judges(store.root)}
    return record | {
        "settings": settings,
        "title": "" if holds_secret(record.get("title", "")) else record.get("title", ""),
        "stages": stages,
        "claims": sorted(claims),
        "trains": command in ("run", "train", "compare"),
        "resumable": not command.startswith(("export", "report", "check", "compare-report")),
    }


def _unspell_defaults(settings: Json) -> None:
    """Format 1 spelled out every default, and some would now count as the user's choice."""
    data, reward, prompt = (settings.get(name, {}) for name in ("data", "reward", "prompt"))
    if isinstance(data.get("train"), list):
        data["train"] = [
            own if isinstance(own, str) else WeightedSource(**own).model_dump(mode="json", exclude_defaults=True)
            for own in data["train"]
        ]
    if reward.get("judge", {}).get("key_variable") == "OPENAI_API_KEY":
        del reward["judge"]["key_variable"]
    asks_otherwise = reward.get("verifier") == "code" or "gym:" in json.dumps(data.get("train"))
    verifiers = set(re.findall(r'"verifier": "([^"]*)"', json.dumps(settings)))
    asks_alike = verifiers <= {"math", "choice"} and not settings.get("environment", {}).get("factory")
    if (asks_otherwise or asks_alike) and prompt.get("template", "").endswith(
        "put your final answer within \\boxed{}."
    ):
        del prompt["template"]
    for name, default in {"verifier": "math", "score_range": [0, 1]}.items():
        if reward.get(name) == default:
            del reward[name]


def _forget_removed(settings: Json) -> None:
    """A strategy that is gone goes by a name like that of a user's, which is shown and never loaded."""
    for section, name in _REMOVED.items():
        settings.get(section, {}).pop(name, None)
    if (plan := settings.get("plan", {})).get("strategy") == "adaptive":
        plan["strategy"] = "removed:adaptive"


def _stages_by_claims(store: Store, claims: list[str], settings: Json) -> dict[str, str]:
    """The first release noted no stages. A manifest has its maker's name for the stage, and that may be another run."""
    found = [own.manifest for own in store.listing(*_PARTS, "samples") if own.name in claims]
    phases = [own for own in found if own.kind == "phase"]
    finals = {own.key for own in phases} - {own.inputs["parent"] for own in phases}
    policies = {own.key: own.inputs["policy"] for own in found if own.kind == "samples"}
    named, files = {}, settings.get("data", {}).get("eval", ())
    for manifest in sorted(found, key=lambda own: own.created):
        name = manifest.stage
        if parts := re.fullmatch(r"(evaluate|problems)-(eval|student|(?<=evaluate-)\w+)-(.+)", name, re.DOTALL):
            suffix = "-samples" if manifest.kind == "samples" else ""
            benchmark = _name_of(files[0]) if len(files) == 1 else parts[3].removesuffix(suffix)
            policy = policies.get(manifest.inputs.get("samples", manifest.key))
            role = parts[2] if parts[2].startswith("step") else "final" if policy in finals else "base"
            name = (
                f"problems-eval-{benchmark}" if manifest.kind == "problems" else f"evaluate-{role}-{benchmark}{suffix}"
            )
        named[name] = f"{manifest.kind}/{manifest.key}"
    return named


def _roles(store: Store, named: dict[str, str], settings: Json) -> list[Json]:
    """Format 1 told what a stage was for by its name."""
    files = [name.split("-", 2)[2] for name in named if name.startswith(("problems-eval-", "problems-student-"))]
    stages, last_step = [], None
    for name, artifact in named.items():
        if name.startswith("train-epoch") and (phase := store.find(*artifact.split("/"))):
            last_step = max(last_step or 0, phase.facts["last_step"])
    for name, artifact in named.items():
        kind = artifact.partition("/")[0]
        role: Json = {"part": _PARTS.get(kind) or name.partition("-")[0], "name": name, "artifact": artifact}
        if epoch := re.match(r"\w+-epoch(\d+)", name):
            role["epoch"] = int(epoch[1])
        if when := re.fullmatch(r"(?:train-sft|problems-pairs)-(\w+)", name):
            role["policy"] = when[1]
        if kind == "problems":
            _, use, *rest = name.split("-", 2)
            role["source"] = rest[0] if rest else _name_of(settings["data"]["train"])
            role["benchmark"] = None if use == "train" else rest[0]
        stem = name.removesuffix("-samples") if kind == "samples" else name
        if scored := re.fullmatch(r"evaluate-([a-z]+)(\d*)-(.+)", stem, re.DOTALL):
            policy, step, benchmark = scored.groups()
            # Under several controllers, a benchmark's name has theirs after its file's.
            source = max((file for file in files if f"{benchmark}-".startswith(f"{file}-")), key=len, default=None)
            steps = {"base": 0, "final": last_step, "step": int(step or 0)}
            role |= {"policy": policy, "step": steps.get(policy), "benchmark": benchmark, "source": source}
        stages.append(role)
    return stages


def _name_of(source: Any) -> str:
    source = source[0] if isinstance(source, list) else source
    path = source if isinstance(source, str) else source.get("name") or source["path"]
    return "holdout" if path.startswith("holdout:") else Path(path.rpartition(":")[2]).name.partition(".")[0]


@contextmanager
def _draft(store: Store) -> Iterator[Path]:
    """It has the name of a removed artifact, so whatever a kill leaves of it is cleared away."""
    (folder := store.root / "scratch" / f"removed-{uuid4().hex}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
