import json
import struct

import polars as pl
import pytest
from pydantic import ValidationError

from sgpo_core.config.logging import LogSettings
from sgpo_core.errors import InputError
from sgpo_core.report import trackers

ROWS = [{"step": step, "reward": step / 4, "entropy": None} for step in (1, 2, 3)]


def track(store, **log):
    """In a run's order: the base score, a cached phase, a live one, a score on the way, the final one, and a repeat."""
    pl.DataFrame(ROWS[:1]).write_parquet(store / "steps.parquet")
    tracking, score = trackers.Trackers(), {"majority": 1.0, "cut_off": 0.0, "mean_tokens": 2.0, "pass_at": {"1": 0.5}}
    with tracking.opened(LogSettings(**log), {"name": None, "seed": 7, "plan": {"strategy": "sgpo"}}, store):
        tracking.scores("test", 0, score | {"avg": 0.25})
        for rows in (store / "steps.parquet", ROWS[1:2], ROWS[1:]):
            tracking.steps(rows)
        tracking.scores("test", 2, score | {"avg": 0.5})
        tracking.scores("test", 3, score | {"avg": 0.75})
        tracking.scores("test", 2, score | {"avg": 0.5})


def test_nothing_is_written_by_default(tmp_path):
    track(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["steps.parquet"]


def test_tensorboard_reads_each_point_once_and_in_order(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        track(tmp_path, tensorboard=str(tmp_path / "board"))
    [folder] = (tmp_path / "board").glob("sgpo-seed7-*")
    events = EventAccumulator(str(folder)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/reward")] == [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert [(each.step, each.value) for each in events.Scalars("eval/test/avg")] == [(0, 0.25), (2, 0.5), (3, 0.75)]


def test_wandb_records_offline(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        track(tmp_path, wandb="tests", wandb_offline=True)
    finally:
        wandb.teardown()
    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    # After the file's header, each record has a checksum, a length and a type.
    data, rows = file.read_bytes()[7:], []
    while data:
        _, length, _ = struct.unpack("<IHB", data[:7])
        items, data = Record.FromString(data[7 : 7 + length]).history.item, data[7 + length :]
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    assert {row["step"]: row["train/reward"] for row in rows if "train/reward" in row} == {1: 0.25, 2: 0.5, 3: 0.75}
    assert {row["step"]: row["eval/test/avg"] for row in rows if "eval/test/avg" in row} == {0: 0.25, 2: 0.5, 3: 0.75}


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_named(name, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        track(tmp_path, **{name: "somewhere"})


def test_bad_settings_name_their_cause(tmp_path):
    with pytest.raises(InputError, match=r"Cannot write to log\.tensorboard"):
        track(tmp_path, tensorboard=str(tmp_path / "steps.parquet"))
    with pytest.raises(ValidationError, match=r"needs log\.wandb"):
        LogSettings(wandb_offline=True)
    with pytest.raises(ValidationError, match="project's name"):
        LogSettings(wandb="false")
