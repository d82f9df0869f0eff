"""The variants of a recipe that a comparison runs, from its strategies and sweeps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError

_PIECE = re.compile(r"""(?<![\w])(?:"(?:[^"\\]|\\.)*"|'[^']*')|.""", re.DOTALL)
_OWN_SETTING = re.compile(r":(?=[a-z_][\w.]*=)")


@dataclass(frozen=True)
class Variant:
    name: str
    runs: tuple[Settings, ...]
    """One for each seed."""


def load_variants(
    recipe: str | None, overrides: Sequence[str], strategies: str | None, sweeps: Sequence[str], seeds: int
) -> list[Variant]:
    """Every strategy with every combination of swept values, all validated. The first is the baseline."""
    if seeds < 1:
        raise InputError(f"A comparison needs at least one seed, not {seeds}.")
    entries = [""] if strategies is None else _values(strategies, "--strategies")
    variants: list[Variant] = []
    for entry, *swept in product(entries, *map(_sweep, sweeps)):
        strategy, *own = _OWN_SETTING.split(entry)
        changes = [*([f"plan.strategy={strategy}"] if entry else []), *own, *swept]
        _check_keys(keys := [change.partition("=")[0] for change in changes])
        try:
            settings = load_settings(recipe, [*overrides, *changes])
        except InputError as error:
            # Only the keys, since a refused value may be a secret.
            where = f"\n(In variant {len(variants) + 1}, which sets {', '.join(keys)}.)" if keys else ""
            raise InputError(f"{error}{where}") from None
        shown = [change for change in (*own, *swept) if not change.startswith("plan.strategy=")]
        name = " ".join([settings.plan.name, *shown])
        if twin := next((variant for variant in variants if variant.runs[0] == settings), None):
            raise InputError(f"The variants {twin.name!r} and {name!r} have the same settings.")
        if any(variant.name == name for variant in variants):
            raise InputError(f"Two variants are called {name!r}. Give their files or functions different names.")
        if not settings.data.eval:
            raise InputError(f"{name} has no benchmark to be compared on. Set data.eval.")
        runs = tuple(settings.model_copy(update={"seed": settings.seed + offset}) for offset in range(seeds))
        variants.append(Variant(name, runs))
    return variants


def check_target(target: float | None) -> None:
    if target is not None and not 0 <= target <= 1:
        raise InputError(f"--target is an avg@k from 0 to 1, not {target:g}.")


def _check_keys(keys: list[str]) -> None:
    if "seed" in keys:
        raise InputError(
            "Variants are paired by seed, so it cannot differ. Use --seeds N, and --set seed= for the first."
        )
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{twice[0]} is varied twice. Give its values once, in --strategies or in one --sweep.")


def _sweep(sweep: str) -> list[str]:
    key, equals, values = sweep.partition("=")
    if not (key.strip() and equals):
        raise InputError(f"A sweep must be KEY=A,B, such as plan.alpha=0,0.1, not {sweep!r}.")
    return [f"{key.strip()}={value}" for value in _values(values, f"--sweep {key}")]


def _values(text: str, option: str) -> list[str]:
    """Split at the commas that are outside quotes, lists and tables."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    if depth:
        raise InputError(f"{option} has brackets that do not match. Quote a value that holds one.")
    if not all(value.strip() for value in values):
        raise InputError(f"{option} has an empty value.")
    return [value.strip() for value in values]
