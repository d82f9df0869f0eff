import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from sgpo_core.engines.hardware import reserve_gpus
from sgpo_core.errors import InputError
from sgpo_core.store import upkeep
from sgpo_core.store.store import Store
from support.runs import Heard, made, run, wait_until


def files(store):
    return {path for path in store.rglob("*") if path.is_file() and path.parent.name != "locks"}


@pytest.mark.parametrize(
    ("file", "rebuilt"),
    [
        ("profile/*/difficulty.parquet", {"profile-table"}),
        ("plan/*/manifest.json", {"plan"}),
        ("weights/*/*.safetensors", {"train-epoch1-g2", "train-epoch1-g4", "train-epoch1-g8"}),
    ],
)
def test_a_damaged_file_is_named_and_rebuilt(recipe, finished, file, rebuilt):
    [path] = finished.glob(file)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert [name for name, fault in upkeep.damage(Store(finished)) if fault] == [f"{path.parts[-3]}/{path.parts[-2]}"]
    heard = Heard()
    assert made(run(recipe, finished, events=heard)) == rebuilt
    assert sum(str(path) in message for message in heard.messages) == 1
    assert not any(fault for _, fault in upkeep.damage(Store(finished)))


def test_damaged_samples_are_drawn_again(recipe, finished):
    for shard in finished.glob("shard/*/samples.parquet"):
        shard.write_bytes(shard.read_bytes()[:100])
    # On a GPU the new samples would differ, so they are graded anew. An equal table gives the same plan.
    graded = {"profile-samples": "profile-table"} | {
        f"evaluate-{own}-test-samples": f"evaluate-{own}-test" for own in ("base", "final")
    }
    assert made(run(recipe, finished)) == {*graded, *graded.values(), "report"}


def test_a_store_holds_nothing_that_can_run_code(finished):
    assert {path.suffix for path in files(finished)} <= {".json", ".parquet", ".safetensors", ".html"}


def test_a_newer_format_is_refused(recipe, finished):
    (finished / "store.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        run(recipe, finished)


def on_its_own_disk(script, tmp_path, *arguments):
    """Runs a script in a mount namespace, in which `disk` is a small file system."""
    (tmp_path / "disk").mkdir()
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mount -t tmpfs -o size=8m tmpfs disk"
    if not shutil.which("unshare") or subprocess.run([*unshare, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*unshare, f"{mount}; {script}", "sh", sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)


def test_a_full_or_read_only_disk_is_a_clear_error_and_the_store_stays_sound(recipe, tmp_path):
    done = on_its_own_disk('"$1" "$2" "$3"', tmp_path, Path(__file__).with_name("fill_the_disk.py"), recipe)
    assert done.returncode == 0, done.stderr
    outcomes = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('["')]
    assert [kind for kind, _, _ in outcomes] == ["SgpoError", "SgpoError", "done", "InputError"]
    assert all("The disk is full" in message for _, message, _ in outcomes[:2])
    assert "Cannot write to the store" in outcomes[3][1]
    assert all(sound for _, _, sound in outcomes)


def test_runs_queue_for_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("SGPO_GPU_LOCKS", str(tmp_path / "locks"))
    heard, got = Heard(), []

    def second_run():
        with reserve_gpus([1, 2], 2, heard.say) as gpus:
            got.append(gpus)

    code = "import time; from sgpo_core.engines.hardware import reserve_gpus as r\n"
    code += "with r([0, 1], 2, print): print('held', flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with reserve_gpus(range(4), 2, heard.say) as free:
                assert free == (2, 3)
            waiter = threading.Thread(target=second_run, daemon=True)
            waiter.start()
            wait_until(lambda: heard.messages, "the second run to queue")
            assert not got
        finally:
            holder.kill()
    waiter.join(60)
    assert got == [(1, 2)]


def test_what_a_store_holds_has_the_users_usual_permissions(finished, tmp_path):
    (usual := tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in files(finished)} == {usual.stat().st_mode}
