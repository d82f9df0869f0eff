"""Finds a model's config.json, and nothing else of it."""

import json
from pathlib import Path
from typing import Any

from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.errors import DownloadError, InputError
from sgpo_core.estimate.architecture import Architecture, read_architecture
from sgpo_core.estimate.published import MODELS

_TIMEOUT_SECONDS = 5


def find_architecture(model: str, trust_remote_code: bool, assumptions: list[str]) -> Architecture:
    config, folder = find_config(model)
    if folder is None:
        assumptions.append(f"The config.json of {model} is not on this disk, so its published sizes are used.")
        return read_architecture(config)
    architecture = read_architecture(config, str(folder), trust_remote_code)
    if packing_obstacle(config):
        assumptions.append(f"sgpo pads the batches of {model}, which takes more time and memory than is counted here.")
    return architecture


def find_config(model: str) -> tuple[dict[str, Any], Path | None]:
    """From a folder, the hub's cache, the published figures, or the hub, in that order. Also gives its folder."""
    folder = Path(model).expanduser()
    repository, _, revision = model.partition("@")
    if folder.is_dir():
        file = folder / "config.json"
    elif model.startswith((".", "/", "~")) or repository.count("/") > 1 or folder.exists():
        raise InputError(f"The model {model} is not a folder.")
    elif cached := _cached(repository, revision):
        file = cached
    elif repository in MODELS:
        return MODELS[repository], None
    else:
        file = _download(repository, revision)
    try:
        return dict(json.loads(file.read_bytes())), file.parent
    except FileNotFoundError:
        raise InputError(f"The model folder {folder} has no config.json.") from None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file} as a JSON object: {error}") from None


def _cached(repository: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    except ValueError:
        raise InputError(f"The model {repository} is neither a folder nor a name on the hub.") from None
    return Path(found) if isinstance(found, str) else None


def _download(repository: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(
            hf_hub_download(repository, "config.json", revision=revision or None, etag_timeout=_TIMEOUT_SECONDS)
        )
    except Exception as error:  # The hub's errors share no base class.
        answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        status = next((answer.status_code for answer in answers if answer is not None), None)
        advice = "A folder that holds only its config.json will do."
        if status in (400, 401, 403, 404):
            message = f"The model {repository} is neither a folder nor open to you on the hub ({status}). {advice}"
            raise InputError(message) from None
        reason = status or type(error.__cause__ or error).__name__
        raise DownloadError(f"Cannot fetch the config.json of {repository} ({reason}). {advice}") from None
