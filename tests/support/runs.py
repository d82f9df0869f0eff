"""Runs the pipeline: in this process without Prefect, or as the real command."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
import psutil

from sgpo_core.commands.run import dry_run, only, run_command
from sgpo_core.config.load import load_settings
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import look_up, make
from sgpo_core.store.store import Store

SGPO = str(Path(sys.executable).with_name("sgpo"))
STEADY_GAIN = ("plan.strategy=grpo", "plan.epochs=3")
"""The tiny recipe then gains about 0.2 with any seed. Three epochs of sGPO's small batches gain 0.04 to 0.2."""


class Heard:
    def __init__(self):
        self.messages = []

    def say(self, message):
        self.messages.append(message)

    def progress(self, stage, done, total, note=""):
        pass


def run(recipe, store, *overrides, command="run", events=None):
    events = events or Heard()
    executor = only(command, str(recipe), make)
    return run_command(
        Pipeline(load_settings(str(recipe), overrides), Store(store, events.say), events, executor), command
    )


def dry(recipe, store, *overrides):
    return dry_run(Pipeline(load_settings(str(recipe), overrides), Store(store), Heard(), look_up))


def made(result):
    """The stages that missed the cache."""
    return {stage["name"] for stage in result["stages"] if not stage["cached"]}


def stage_path(result, name):
    return next(Path(stage["path"]) for stage in result["stages"] if stage["name"] == name)


def all_steps(result):
    trained = [stage for stage in result["stages"] if stage["name"].startswith("train")]
    parts = [pl.read_parquet(Path(s["path"], "steps.parquet")).with_columns(stage=pl.lit(s["name"])) for s in trained]
    return pl.concat(parts, how="diagonal_relaxed")


def final_weights(result):
    return [file.read_bytes() for file in sorted(Path(result["model"]).glob("*.safetensors"))]


def scores(result):
    return {score["policy"]: score["avg"] for score in result["scores"]}


def sgpo(*arguments, status=0, **options):
    done = subprocess.run([SGPO, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    return done


def sgpo_json(*arguments, **options):
    return json.loads(sgpo(*arguments, "--json", **options).stdout)


def wait_until(condition, what, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def kill_remaining(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def alive(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]
