"""Data sets on the Hugging Face hub, pinned to a revision and usable offline once fetched."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel, ValidationError

from sgpo_core.config.data import Source
from sgpo_core.errors import DownloadError, InputError, SgpoError
from sgpo_core.problems.sources.splits import card_files

_TIMEOUT_SECONDS = 10


class Snapshot(BaseModel):
    """The files of one config and split at one commit."""

    repo: str
    revision: str
    files: list[str]
    notes: list[str]


def resolve(source: Source) -> Snapshot:
    """Ask the hub for the current commit. If it cannot be reached, use the one last seen."""
    from huggingface_hub import HfApi

    repo, _, wanted = source.path.partition("@")
    record = _record_of(source)
    known = None
    with suppress(FileNotFoundError, ValidationError):
        known = Snapshot.model_validate_json(record.read_bytes())
    try:
        with _explained(source.path):
            revision = str(HfApi().dataset_info(repo, revision=wanted or None, timeout=_TIMEOUT_SECONDS).sha)
            if known and known.revision == revision:
                return known
            notes: list[str] = []
            addresses = card_files(repo, source, notes, revision)
    except DownloadError:
        if known:
            return known
        raise
    files = [unquote(address.partition(f"@{revision}/")[2]) for address in addresses]
    if not all(files):
        raise InputError(f"The data set {repo} keeps its files elsewhere. Download them, and give their path.")
    snapshot = Snapshot(repo=repo, revision=revision, files=files, notes=notes)
    with suppress(OSError):  # a read-only cache only costs the offline fallback
        record.parent.mkdir(parents=True, exist_ok=True)
        aside = record.with_suffix(f".{uuid.uuid4().hex}")
        aside.write_text(snapshot.model_dump_json(), encoding="utf-8")
        aside.replace(record)
    return snapshot


def download(source: Source, notes: list[str]) -> list[Path]:
    """Local copies of the source's files. Those in the hub's cache need no network."""
    from huggingface_hub import hf_hub_download

    snapshot = resolve(source)
    notes += [f"Read revision {snapshot.revision}.", *snapshot.notes]
    with _explained(source.path):
        return [
            Path(hf_hub_download(snapshot.repo, file, repo_type="dataset", revision=snapshot.revision))
            for file in snapshot.files
        ]


def _record_of(source: Source) -> Path:
    from huggingface_hub import constants

    request = repr((source.path, source.config, source.split or source.default_splits))
    return Path(constants.HF_ASSETS_CACHE) / "sgpo" / f"{hashlib.sha256(request.encode()).hexdigest()}.json"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Tell a refusal, which a retry cannot mend, from a fault that may pass."""
    from huggingface_hub.errors import HFValidationError

    try:
        yield
    except SgpoError:
        raise
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (400, 401, 403, 404) or isinstance(error, HFValidationError):
            raise InputError(
                f"{name} is neither a file or folder here, nor a data set that the Hugging Face hub lets us read. "
                "Check the name; for a private or gated one, run `hf auth login`."
            ) from error
        # The hub's HTTP library differs between its versions, and its errors share no base class with OSError.
        if isinstance(error, OSError) or type(error).__module__.startswith(("httpx", "httpcore")):
            raise DownloadError(f"{name} is not on this disk, and fetching it from the hub failed: {error}") from error
        raise
