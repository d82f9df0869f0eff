"""Runs in a release's own environment: `drive.py COMMIT JOB.json` makes the job's runs, and writes record.json."""

import argparse
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

from sgpo_core.config.load import builtin_recipes, load_settings, setting_fields
from sgpo_core.errors import InputError

play = runpy.run_path(str(Path(__file__).with_name(sys.argv[1]) / "play.py"))["play"]
JOB = json.loads(Path(sys.argv[2]).read_text())
FOLDER = Path(sys.argv[2]).parent


class Quiet:
    def say(self, message):
        pass

    def progress(self, stage, done, total, note=""):
        pass


class Killer(Quiet):
    """Kills its process in the profile's second shard, or a step after a checkpoint, from the third step on."""

    def __init__(self, store, part):
        self.store, self.part, self.stepped = store, part, set()

    def progress(self, stage, done, total, note=""):
        if self.part == "profile" and any(self.store.glob("shard/*")):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.part == "train" and stage != "training" and note.startswith("step"):
            step = int(note.split()[1].rstrip(":"))
            if step >= 3 and stage in self.stepped:
                while [path.name[-8:] for path in self.store.glob("checkpoint/*")] != [f"{step - 1:08}"]:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            self.stepped.add(stage)


def interrupt(name, case, part):
    store, settings = FOLDER / name, [*JOB["cases"][case]["settings"], JOB["every_step"]]
    arguments = JOB["cases"][case]["command"], settings, store, Killer(store, part)
    process = multiprocessing.get_context("fork").Process(target=play, args=arguments, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == -signal.SIGKILL, f"{name} was not killed: {process.exitcode}"


def command_lines(parser, start=()):
    """The shortest line of each command, and that line with each flag and each of its choices."""
    actions = [action for action in parser._actions if not isinstance(action, argparse._HelpAction)]
    for action in actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, below in action.choices.items():
                yield from command_lines(below, [*start, name])
            return
    shortest = [*start, *(word for each in actions if each.required for word in (*each.option_strings[:1], "1"))]
    yield shortest
    for action in actions:
        if action.nargs == "?":
            yield [*shortest, "1"]
        for flag in action.option_strings:
            values = [[]] if action.nargs == 0 else [[value] for value in action.choices or ["1"]]
            yield from ([*shortest, flag, *value] for value in values)


def accepted_overrides():
    """Each setting at its default, at each of its named values, and at a few values of every type."""
    defaults = load_settings(None).model_dump(mode="json")
    for key, field in setting_fields():
        types = field.annotation, *get_args(field.annotation)
        named = [value for each in types if get_origin(each) is Literal for value in get_args(each)]
        default = defaults
        for part in key.split("."):
            default = default[part]
        tried = [default, *named, True, False, 0, 1, 2, 0.5, "text", ["text"]]
        for override in [f"{key}=none"] * (default is None) + [f"{key}={json.dumps(value)}" for value in tried]:
            with suppress(InputError):
                if not override.endswith(("=null", "=none")) or default is None:
                    load_settings(None, [override])
                    yield override


def interface():
    from sgpo.flows.cli import build_parser
    from sgpo.flows.deployments import FLOWS

    return {
        "command_lines": list(command_lines(build_parser())),
        "overrides": list(accepted_overrides()),
        "defaults": load_settings(None).model_dump(mode="json"),
        "recipes": builtin_recipes(),
        "deployments": {
            f"{flow.name}/{name}": {
                "function": [flow.fn.__module__, flow.fn.__name__],
                "parameters": flow.parameters.model_dump_for_openapi()["properties"],
            }
            for name, flow in FLOWS.items()
        },
    }


# The runs to kill are forked before any thread exists, and after the slow imports, which they then share.
for module in ("peft", "transformers.models.llama.modeling_llama"):
    import_module(module)
for name, (case, part) in JOB["killed"].items():
    interrupt(name, case, part)
assert Path(sys.modules["sgpo_core"].__file__).is_relative_to(sys.prefix), "today's code was imported"
results = {name: play(own["command"], own["settings"], FOLDER / "store", Quiet()) for name, own in JOB["cases"].items()}
(FOLDER / "record.json").write_text(json.dumps({"results": results, **interface()}).replace(f"{FOLDER}/", "../"))
