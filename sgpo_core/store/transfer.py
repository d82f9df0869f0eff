"""Copies a run from one store into another."""

import shutil
from pathlib import PurePosixPath

from sgpo_core.errors import InputError
from sgpo_core.store.artifact import MANIFEST, Artifact, Damaged
from sgpo_core.store.lease import CLAIMS_LOCK, Lease, leased
from sgpo_core.store.records import RunRecord
from sgpo_core.store.store import KINDS, Store


def copy_run(source: Store, target: Store, record: RunRecord) -> None:
    """With all that it claims. Its record appears only once that is there, and nothing of the target's is replaced."""
    with leased(target, "transfer", {}, resumable=False) as lease:
        artifacts = [artifact for claim in record.claims for artifact in _claimed(source, claim)]
        lacking = [own for own in artifacts if not target.path(own.manifest.kind, own.key).exists()]
        target.require_space(sum(own.size for own in lacking), "Copying the run")
        for artifact in artifacts:
            _copy(artifact, target, lease)
        with target.lock(CLAIMS_LOCK):
            record.write(target)
        lease.give_up_claims()


def _claimed(store: Store, claim: str) -> list[Artifact]:
    kind, _, key = claim.partition("/")
    stored = store.keys(kind) if kind in KINDS else []
    keys = [own for own in stored if own.startswith(key)] if key.endswith("-") else [key]
    if not set(keys) <= set(stored):
        raise InputError(f"{store.root} lacks {claim}, so the run is not whole. Copy it again.")
    try:
        return [Artifact.read(store.path(kind, own)) for own in keys]
    except Damaged as damage:
        raise InputError(f"{damage}, so the run is not whole. Copy it again.") from None


def _copy(artifact: Artifact, target: Store, lease: Lease) -> None:
    kind, key = artifact.manifest.kind, artifact.key
    lease.claim(kind, key)
    with target.lock(f"{kind}-{key.partition('-')[0]}"):
        if target.find(kind, key):
            return
        draft = lease.draft()
        try:
            for name in (MANIFEST, *artifact.manifest.files):
                file, parts = artifact.path / name, PurePosixPath(name).parts
                if not parts or {"/", ".."} & set(parts) or not file.resolve().is_relative_to(artifact.path.resolve()):
                    raise Damaged(f"{file} lies outside its artifact")
                if not file.is_file():
                    raise Damaged(f"{file} is missing")
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, draft / name)
            Artifact(draft, artifact.manifest).verify()
        except Damaged as damage:
            cause = str(damage).replace(str(draft), str(artifact.path))
            raise InputError(f"{cause}, so the run is not whole. Copy it again.") from None
        target.place(draft, artifact.manifest)
