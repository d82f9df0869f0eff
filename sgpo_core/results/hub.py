"""Pushes an exported model to the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from sgpo_core.errors import InputError, SgpoError


def prepare_repository(name: str) -> str:
    """A new one is private, and one that holds anything is left alone. Returns its address."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise InputError("--push takes a repository on the hub, as OWNER/NAME.")
    with _explained(name):
        address = HfApi().create_repo(name, private=True, exist_ok=True)
        held = set(HfApi().list_repo_files(name)) - {".gitattributes"}
    if held:
        raise InputError(f"{name} holds {min(held)} already, and is never overwritten. Name a new or empty repository.")
    return str(address)


def push(folder: Path, name: str) -> None:
    with _explained(name):
        HfApi().upload_folder(repo_id=name, folder_path=folder, commit_message="Add a model trained with sgpo")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            raise InputError(
                f"The hub does not let you write to {name} ({status}). Run `hf auth login`, or set HF_TOKEN."
            ) from None
        raise SgpoError(f"The hub refused the push to {name} ({status}): {error.server_message or ''}") from None
    except Exception as error:
        raise SgpoError(f"The push to {name} failed: {type(error).__name__}: {error}") from None
