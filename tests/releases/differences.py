"""Where today's result differs from a release's, beyond the corrections that were made since."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from safetensors.numpy import load_file

from sgpo_core.rewards.verifier import RULES
from support.runs import made


class Correction(NamedTuple):
    why: str
    cases: str
    fields: str
    """Patterns for whole names, of cases and of `fields_of`. These fields must still exist."""
    tolerance: float | None = None
    """None allows any value."""
    relative: bool = False


RELEASED_RULES = {"d0ce4de": {"math": 1, "choice": 1}}
"""Each verifier here has a case of its name."""
GRADING = ("problems-train", "problems-eval-{0}", "profile-table", "evaluate-base-{0}", "evaluate-final-{0}")
"""The stages that depend on a verifier's rules, for the name of a benchmark."""
CORRECTIONS = {
    "d0ce4de": [
        Correction("Intervals were too narrow", ".*", r".*/interval/[01]"),
        Correction(
            "Shards stream through one queue, so other prompts share their beginnings",
            ".*",
            r"((runs|variants)/sgpo/(curve/\d/)?)?(flops|profiling)/executed|ledger/(profile|teacher's .*)/executed",
            tolerance=0.05,
            relative=True,
        ),
        Correction(
            "Shared devices sample two steps at once, so the third is fresh. The two first train on the same rollouts",
            "stale",
            r"steps/.*/(flops_executed|[34]/(?!step|prompts|rollouts).*)|weights/.*|(flops|ledger/train)/.*",
        ),
        Correction("They are sampled in one batch, which rounds otherwise", "stale", r"steps/.*", tolerance=1e-6),
        Correction("The report shows other things", ".*", r"stages/report(-comparison)?/key"),
        Correction(
            "These objectives gain importance weights, which only rounding keeps from being 1 in these runs",
            "objective-(gspo|rloo)",
            r"weights/.*|steps/.*",
            tolerance=1e-5,
        ),
        Correction("A verifier's error leaves the means of a step", "erring", r"steps/.*/(reward|accuracy)"),
        Correction(
            "A verifier's error is neither right nor wrong, so it leaves pass rates",
            "erring",
            r"scores/[^/]+/(avg|avg_finished|majority|pass_at/.*)|curve/[^/]+/(avg|avg_finished|majority|pass_at/.*)",
        ),
    ]
}

_TIME = re.compile(r"(device_)?seconds(_\w+)?")
_ROW_NAMES = ("variant", "name", "part", "policy", "step")


def fields_of(result):
    """A result, its step logs and its final weights, as one flat mapping from names such as `stages/plan/key`."""
    whole = {"stages": result["stages"], "steps": {}}
    for stage in result["stages"]:
        if stage["name"].startswith("train"):
            whole["steps"][_name(stage)] = pl.read_parquet(Path(stage["path"], "steps.parquet")).to_dicts()
    whole |= result
    if "model" in result:
        files = Path(result["model"]).glob("*.safetensors")
        whole["weights"] = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return dict(flat(whole))


def flat(value, name=""):
    if isinstance(value, list):
        named = {_name(each) or str(place): each for place, each in enumerate(value)}
        assert len(named) == len(value), f"rows of {name} share a name"
        value = named
    if not isinstance(value, dict):
        yield name, value
        return
    for part, each in value.items():
        # These depend on the clock, the store's place and what it held before, so they only have to be there.
        varies = _TIME.fullmatch(part) or (part in ("path", "model", "report", "cached", "new") and _is_field(value))
        yield from flat("present" if varies else each, f"{name}/{part}" if name else part)


def _is_field(parent):
    return bool(parent.keys() & {"stages", "key", "part"})


def _name(row):
    if not isinstance(row, dict):
        return ""
    parts = [name for name in _ROW_NAMES if name in row and (name != "step" or row.get("policy", "step") == "step")]
    return ":".join(str(row[name]) for name in parts)


def graded_again(release, case):
    """The stages of a case that today's rules must make again, and none while they are the release's rules."""
    if RULES.get(case) == RELEASED_RULES[release.commit].get(case):
        return set()
    [benchmark] = {score["benchmark"] for score in release.record["results"][case]["scores"]}
    return {name.format(benchmark) for name in GRADING}


def corrected(release, case, field):
    rules = [Correction("New rules", case, f"stages/{name}/key") for name in graded_again(release, case)]
    rows = [*CORRECTIONS[release.commit], *rules]
    return next((row for row in rows if re.fullmatch(row.cases, case) and re.fullmatch(row.fields, field)), None)


def assert_same(release, case, result):
    """Today's result may have more fields. Keys are compared first, then steps, then scores and weights."""
    then, now, faults = fields_of(release.record["results"][case]), fields_of(result), []
    for field, old in then.items():
        if field not in now:
            faults.append(f"{field} is gone")
        elif not _same(old, new := now[field], corrected(release, case, field)):
            is_tensor = isinstance(old, np.ndarray) and old.shape == new.shape
            faults.append(f"{field} moved by {abs(old - new).max():.3g}" if is_tensor else f"{field}: {old} → {new}")
    assert not faults, "\n".join([f"The case {case} differs from {release.commit} in {len(faults)}:", *faults[:8]])


def computed(store):
    """The artifacts that took a model to make."""
    return {path.relative_to(store) for kind in ("shard", "phase", "weights") for path in store.glob(f"{kind}/*")}


def assert_reused(release, case, result, store):
    """The result comes from `store`, which began as a copy of the release's."""
    assert computed(store) == computed(release.folder / "store")
    assert made(result) - {"report", "report-comparison"} == graded_again(release, case)
    assert_same(release, case, result)


def _same(old, new, correction):
    if correction and correction.tolerance is None:
        return True
    if np.shape(old) != np.shape(new):
        return False
    if correction and correction.relative:
        return abs(new - old) <= correction.tolerance * old
    if correction and isinstance(old, float | np.ndarray) and new is not None:
        return np.allclose(old, new, rtol=0, atol=correction.tolerance)
    return old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old == new
