"""What a store may remove. These start from the store that the first release wrote."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from sgpo_core.errors import InputError
from sgpo_core.store import upkeep
from sgpo_core.store.artifact import Manifest
from sgpo_core.store.garbage import collect_garbage
from sgpo_core.store.lease import Lease
from sgpo_core.store.migrations import open_store
from sgpo_core.store.records import Role, read_records
from sgpo_core.store.store import KINDS, Store

KEY, DEAD_RUN, DRAFT = "0123456789abcdef01234567", "20240101-120000-abcdef", "ab" * 16
WEIGHTS, RELEASED_RUN = "b4c28476c6f19294d2dc8afc", "20261225-081606-337269"


@pytest.fixture
def store(tmp_path):
    with tarfile.open(Path(__file__).with_name("stores") / "format-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    record = tmp_path / f"store/runs/{RELEASED_RUN}.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"started": 0}))
    return open_store(tmp_path / "store")


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def ran(store, command, key=None, finished=True, settings=None):
    """A run that made one artifact, whose folder it returns."""
    settings = {"seed": int(key or "0", 16)} if settings is None else settings
    lease = Lease(store, command, settings, trains=command == "run", resumable=command not in ("export", "report"))
    lease.note(Role(part="train", name="train"), f"{'phase' if command in ('run', 'distill') else 'plan'}/{key}")
    path = None
    if key:
        lease.claim("weights", key := key * 24)
        path = store.publish(lease.draft(), Manifest(kind="weights", key=key, stage="train")).path
    lease.close(finished)
    return path


def clean(store):
    """Lets go of everything that the released run made."""
    ran(store, "run")
    return collect_garbage(store, 1, dry_run=False)


def artifacts(store):
    return {f"{kind}/{key}" for kind in KINDS for key in store.keys(kind)}


@pytest.mark.parametrize("linked", [None, "scratch", "weights", "runs"])
def test_a_users_files_survive_a_run_and_gc(store, tmp_path, linked):
    if linked:
        (store.root / linked).symlink_to((store.root / linked).rename(tmp_path / "elsewhere"))
    names = ["scratch/notes/a.txt", "scratch/removed-rows/a.txt", f"scratch/{DEAD_RUN}/a.txt", "scratch/a.txt"]
    names += ["runs/x.json", f"runs/{RELEASED_RUN}/notes.txt", "locks/mine.lock"]
    names += [f"{kind}/{folder}/config.json" for kind in KINDS for folder in ("tuned", KEY)]
    mine = [put(store.root / name) for name in [*names, f"plan/{KEY}/manifest.json"]]
    log = put(store.root / f"runs/{RELEASED_RUN}/rank-0.log")
    assert not any(fault for _, fault in upkeep.damage(store))
    assert clean(store)["forgotten_runs"] == [RELEASED_RUN]
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert artifacts(store) == {f"{kind}/{KEY}" for kind in KINDS} and not log.exists()


def test_links_and_what_they_point_at_survive(store, tmp_path):
    mine = [put(tmp_path / "mine" / name) for name in ("rank-0.log", f"{DRAFT}/a.txt")]
    names = [f"scratch/{DEAD_RUN}", f"scratch/removed-{DRAFT}", f"runs/{RELEASED_RUN}", f"weights/{WEIGHTS}/data"]
    links = [store.root / name for name in names]
    for link in links:
        link.symlink_to(tmp_path / "mine")
    optimizer = store.path("optimizer", WEIGHTS)
    optimizer.symlink_to(optimizer.rename(tmp_path / "moved"))
    assert {row["name"] for row in clean(store)["spared"]} == {f"weights/{WEIGHTS}", f"optimizer/{WEIGHTS}"}
    assert all(path.exists() for path in [*mine, *links]) and store.find("optimizer", WEIGHTS)


def test_linked_folders_keep_what_another_store_made(store, tmp_path):
    other = Store(tmp_path / "other")
    other.root.mkdir()
    for name in ("weights", "scratch"):
        (other.root / name).symlink_to(store.root / name)
    draft = (running := Lease(store, "run", {})).draft()
    clean(other)
    assert draft.exists() and store.find("weights", WEIGHTS)
    running.close(finished=True)


@pytest.mark.parametrize("manifest", [None, "", "{}"])
def test_damaged_artifacts_and_abandoned_scratch_are_cleaned(store, manifest):
    for file in store.root.glob("*/*/manifest.json"):
        file.unlink() if manifest is None else file.write_text(manifest)
    put(store.root / f"scratch/{DEAD_RUN}/{DRAFT}/model-00001.safetensors")
    put(store.root / f"scratch/removed-{DRAFT}/plan.parquet")
    assert {name for name, fault in upkeep.damage(store) if fault} == artifacts(store)
    planned = collect_garbage(store, None, dry_run=True)["removed"]
    assert [row["bytes"] for row in planned if row["name"].startswith("scratch")] == [4, 4]
    clean(store)
    assert not artifacts(store) and not list((store.root / "scratch").iterdir())


@pytest.mark.parametrize("damaged", ["config.json", "manifest.json"])
def test_a_users_file_in_an_artifact_survives_eviction_and_rebuilding(store, damaged):
    messages = []
    store = Store(store.root, messages.append)
    notes = put(store.path("weights", WEIGHTS) / "notes.txt")
    put(notes.with_name(damaged), "{")
    assert clean(store)["spared"] == [
        {"name": f"weights/{WEIGHTS}", "reason": "it holds notes.txt, which sgpo did not write"}
    ]
    lease = Lease(store, "run", {})
    lease.evict("weights", WEIGHTS)
    assert notes.exists()
    store.publish(lease.draft(), Manifest(kind="weights", key=WEIGHTS, stage="train"))
    lease.close(finished=True)
    [moved] = store.root.glob("weights/*/notes.txt")
    assert str(moved.parent) in messages[-1] and store.find("weights", WEIGHTS)


def test_a_users_file_with_one_of_our_names_is_a_clear_error(tmp_path):
    put(tmp_path / "a/store.json", '{"shop": 1}')
    with pytest.raises(InputError, match="choose another --store"):
        Store(tmp_path / "a")
    store = Store(put(tmp_path / "b/scratch").parent)
    with pytest.raises(InputError, match=r"Cannot write.*scratch"), store.explaining_disk_errors():
        store.create()


def test_gc_counts_the_listed_runs_and_keeps_what_resumes(tmp_path):
    store = Store(tmp_path)
    made = {
        "killed long ago": ran(store, "run", "1", finished=False),
        "old profile": ran(store, "profile", "2"),
        "old student": ran(store, "distill", "3"),
        "old": ran(store, "run", "4"),
        "old export": ran(store, "export", "5", finished=False),
        "newest": ran(store, "run", "6"),
        "student": ran(store, "distill", "7"),
        "profile": ran(store, "profile", "8"),
        "killed": ran(store, "run", "9", finished=False),
    }
    assert not collect_garbage(store, 3, dry_run=False)["removed"]
    assert len(collect_garbage(store, 1, dry_run=False)["unfinished_runs"]) == 2
    assert {name for name, path in made.items() if not path.exists()} == {
        name for name in made if name.startswith("old")
    }


def test_an_interrupted_run_is_resumed_after_a_release_adds_settings(store):
    [released], _ = read_records(store)
    older = {name: value for name, value in released.settings.items() if name != "log"}
    shutil.rmtree(store.root / "runs")
    ran(store, "run", "1", finished=False, settings=older)
    ran(store, "run", settings=older | {"seed": 7})
    assert "unfinished" in {record.status for record in read_records(store)[0]}
    ran(store, "run", settings=older | {"log": {"wandb": None}})
    assert {record.status for record in read_records(store)[0]} == {"finished"}


@pytest.mark.parametrize(
    ("resources", "resumed"), [({"micro_batch_tokens": 64}, True), ({"precision": "bfloat16"}, False)]
)
def test_a_run_on_other_hardware_takes_over_a_killed_one_unless_it_computes_something_else(
    tmp_path, resources, resumed
):
    store = Store(tmp_path)
    Lease(store, "run", {"model": "m"}).close(finished=False)
    Lease(store, "run", {"model": "m", "resources": resources}).close(finished=True)
    assert len(collect_garbage(store, None, dry_run=True)["unfinished_runs"]) == (not resumed)
