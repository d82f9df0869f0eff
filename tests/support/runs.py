"""Runs the pipeline: in this process without Prefect, or as the real command."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import polars as pl
import psutil

from sgpo_core.commands.run import dry_run
from sgpo_core.commands.session import Session
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.store.migrations import open_store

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


def session(store, events=None, **more):
    events = events or Heard()
    return Session(open_store(Path(store), events.say), events, **more)


def run(recipe, store, *overrides, command="run", events=None, **options):
    """`command` is any that has a function of its own name, which takes a session and settings."""
    work = getattr(import_module(f"sgpo_core.commands.{command}"), command)
    opened = session(store, events, recipe=str(recipe))
    return work(opened, opened.settings(overrides), **options)


def dry(recipe, store, *overrides, events=None, **options):
    opened = session(store, events, recipe=str(recipe))
    return dry_run(opened, opened.settings(overrides), **options)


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


@contextmanager
def taken_steps():
    """The numbers of the steps that are taken meanwhile."""
    steps, update = [], WorkerGroup.update

    def noted(self, groups, step, *more):
        steps.append(step)
        return update(self, groups, step, *more)

    with patch.object(WorkerGroup, "update", noted):
        yield steps
