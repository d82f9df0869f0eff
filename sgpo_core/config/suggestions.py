"""Says which setting an unknown name stands for: a slip, a wrong section, or what TRL or verl calls it."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import chain
from typing import NamedTuple

from sgpo_core.config.other_trainers import EQUIVALENTS, Equivalent

# On their own, these last parts say nothing of what is meant.
_VAGUE = ("path", "name", "enable", "strategy")
# Other trainers have many settings that we lack, with names much like those in the table. So those must be closer.
_ALIKE_BESIDE, _ALIKE, _FOREIGN_ALIKE = 0.65, 0.8, 0.95
_VERLS_SECTIONS = ("actor_rollout_ref", "algorithm", "critic", "reward_model", "trainer")
_TABLES = ("where", "vllm", "gym", "template_args", "options")


class _Foreign(NamedTuple):
    name: str
    trainer: str
    row: Equivalent


_FOREIGN = [
    _Foreign(name, trainer, row)
    for row in chain(*EQUIVALENTS.values())
    for trainer, names in (("TRL", row.trl), ("verl", row.verl))
    for name in names.split()
]


def explain_unknown(key: str, value: object, known: Sequence[str]) -> Iterator[str]:
    """A line for the key, or one for each setting in it if it is a section."""
    plain = key.lower().lstrip("+-").replace("-", "_")
    if isinstance(value, dict) and value and not (_named(plain) or _last(plain) in _TABLES):
        for name, inner in value.items():
            yield from explain_unknown(f"{key}.{name}", inner, known)
    else:
        yield f"Unknown setting {key}. {_advice(plain, known)}"


def _advice(key: str, known: Sequence[str]) -> str:
    # Within verl's sections, a name that is merely like one of ours means something else.
    ours = () if key.partition(".")[0] in _VERLS_SECTIONS else known
    found = _named(key) or _same_ending(key, known) or _nearest(key, ours)
    if found is None:
        return "docs/settings.md lists all settings, and docs/migrating.md their names in TRL and verl."
    if isinstance(found, str):
        return f"Did you mean {found}?"
    whose, note = f"{found.trainer}'s {found.name}", found.row.note.replace("`", "")
    if not found.row.setting:
        return f"sgpo has no setting for {whose}. {note}"
    # In [sft], `learning_rate` is sft.lr.
    last = _last(found.row.setting).replace("group_size", "samples")
    beside = f"{key.partition('.')[0]}.{last}"
    if beside in known and beside != found.row.setting and key != found.name:
        return f"Did you mean {beside}?"
    return f"Did you mean {found.row.setting}? It takes the place of {whose}. {note}".rstrip()


def _named(key: str) -> _Foreign | None:
    """The name that shares the longest ending with the key: all of its parts, or at least two."""

    def shared(foreign: _Foreign) -> int:
        parts = foreign.name.split(".")
        counts = range(min(2, len(parts)), len(parts) + 1)
        return max((count for count in counts if key.split(".")[-count:] == parts[-count:]), default=0)

    return best if shared(best := max(_FOREIGN, key=shared)) else None


def _same_ending(key: str, known: Sequence[str]) -> str | None:
    """A setting of ours, in another section."""
    same = [own for own in known if _last(own) == _last(key)]
    return max(same, key=lambda own: _likeness(_section(own), _section(key)) if "." in key else 0, default=None)


def _nearest(key: str, known: Sequence[str]) -> str | _Foreign | None:
    """By the last part. The section only decides between names that are about as close."""
    names: list[tuple[str, str | _Foreign]] = [(own, own) for own in known]
    names += [(foreign.name, foreign) for foreign in _FOREIGN if _last(foreign.name) not in _VAGUE]
    scored = []
    for name, meant in names:
        alike, beside = _likeness(_last(name), _last(key)), _section(name) == _section(key) != ""
        if alike >= (_FOREIGN_ALIKE if isinstance(meant, _Foreign) else _ALIKE_BESIDE if beside else _ALIKE):
            scored.append((alike + 0.2 * beside, meant))
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()
