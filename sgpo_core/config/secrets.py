"""Settings are saved, shown and sent to trackers, so they may hold no secret."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from sgpo_core.errors import InputError

Place = tuple[str, ...]

# A password may hold a slash, but a port before a path is none.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d*/)\S*)@")
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,200}\d)[\w-]{20,})")
_SIGNED_QUERY = re.compile(r"(?i)^(\w+://[^\s?#]*)(?=\S*[?&#][\w.-]*(?:key|token|sig|secret|pass|auth)\w*=)\S*$")
_SECRET_NAME = re.compile(r"(?i)(?:api|access|auth|hf|secret)[_-]?(?:key|token)$|^(?:password|secret|authorization)$")
# What is passed on to a server or a library may go by any name.
_PASSED_ON = {"judge", "vllm"}
_PASSED_ON_NAME = re.compile(
    r"(?i)(?:(?<!cache_)keys?|(?<![be]os_)(?<!pad_)(?<!stop_)token|(?:api|access|auth)[_-]?tokens|secrets?|jwt|pwd"
    r"|(?<![a-z])pass|passw(?:or)?ds?|passphrase|credentials?|headers?|cookies?|auth|authorization|bearer|extra_query)"
    r"(?:[_-]?\d+)?$"
)
# In a judge's request, a key is also told by its looks: a scheme before it, or a long run of letters and digits.
_KEY_LIKE = re.compile(
    r"(?i:\bbearer )[\w.~+/=-]{8}|\bBasic [\w+/]{8,}=|(?<![^\W_])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}"
)
# NAME=VALUE or --name VALUE. `-e NAME` and NAME=$OTHER pass a variable on without showing it.
_ASSIGNED = re.compile(r"""(?<![\w-])(?:([\w-]+)=|--([\w-]+) +)(?=["']?[^\s$"'-])""")
_COMMANDS = {("sandbox", "command"), ("code", "compile"), ("code", "run"), ("environment", "mcp")}
_VARIABLE = re.compile(r"(?!.*(?:[A-Z]{20}|(?=[A-Z]*\d)[A-Z\d]{16}))[A-Z_][A-Z\d_]*")
# The names in these tables are those of the data's columns.
_COLUMNS = {"where", "gym"}
_ADDRESSES = {"url", "server", "cluster"}
_ROUTES = {
    "judge": "put the key in an environment variable, and name that in reward.judge.key_variable",
    "sandbox": "leave it out, since the programs under test could read it too",
    "code": "leave it out, since the programs under test could read it too",
    "server": "set VLLM_API_KEY in the environment",
    "environment": "put it in an environment variable, which a server's command inherits",
    "cluster": "set RAY_AUTH_TOKEN in the environment",
    "log": "set WANDB_API_KEY in the environment",
}


def refuse_secrets(values: object) -> None:
    for place in secrets_in(values):
        route = next((_ROUTES[name] for name in place if name in _ROUTES), "set HF_TOKEN in the environment")
        raise InputError(
            f"{_without_logins('.'.join(place))} holds a key, a token or a password, which would be saved with the "
            f"run. Instead, {route}."
        )


def secrets_in(value: object, place: Place = ()) -> Iterator[Place]:
    if _is_secret(value, place) or (isinstance(value, str) and _cleaned(value, place) != value):
        yield place
    elif isinstance(value, Mapping | BaseModel):
        for name, own in dict(value).items():
            yield from secrets_in(own, (*place, str(name)))
    elif isinstance(value, list | tuple):
        for own in value:
            yield from secrets_in(own, place)


def without_secrets(values: dict[str, Any], place: Place = ()) -> dict[str, Any]:
    """Settings, or anything that holds them. A secret's entry is left out, and a URL loses its login."""

    def clean(value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return without_secrets(value, place)
        if isinstance(value, list | tuple):
            return [clean(own, place) for own in value]
        return _cleaned(value, place) if isinstance(value, str) else value

    entries = ((name, value, (*place, str(name))) for name, value in values.items())
    return {name: clean(value, own) for name, value, own in entries if not _is_secret(value, own)}


def _is_secret(value: object, place: Place) -> bool:
    """Whether the whole of it is one."""
    if not place or not value or isinstance(value, bool) or _COLUMNS.intersection(place):
        return False
    name = place[-1]
    if name == "key_variable":
        return not _VARIABLE.fullmatch(str(value))
    if place[-2:] in _COMMANDS:
        names = map("".join, _ASSIGNED.findall(str(value)))
        return any(map(_PASSED_ON_NAME.search, names))
    is_sent = {"judge", "options"}.issubset(place) and not {"response_format", "prompt_cache_key"}.intersection(place)
    if is_sent and _looks_like_a_key(value):
        return True
    if isinstance(value, str) and name in (*_PASSED_ON, "options"):
        # A table that was mistyped arrives as its text.
        return any(map(_PASSED_ON_NAME.search, re.findall(r"""([\w-]{1,40})["' ]*[=:]""", value)))
    if _PASSED_ON.intersection(place[:-1]):
        # In a JSON schema, a `key` is a field of the judge's reply.
        return bool(_PASSED_ON_NAME.search(name)) and "response_format" not in place
    return bool(_SECRET_NAME.search(name))


def _looks_like_a_key(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_looks_like_a_key, value))
    return isinstance(value, str) and bool(_KEY_LIKE.search(value))


def _cleaned(text: str, place: Place) -> str:
    if _ADDRESSES.intersection(place[-1:]):
        return re.sub(r"(?s)^(\w+://)?(?:.*@)?([^?#]*).*", r"\1\2", text)
    return _without_logins(text)


def _without_logins(text: str) -> str:
    return _SIGNED_QUERY.sub(r"\1", _TOKEN.sub("[secret]", _LOGIN.sub("", text)))


def holds_token(text: str) -> bool:
    """Whether it has a key of a kind that is known by its looks."""
    return bool(_TOKEN.search(text))
