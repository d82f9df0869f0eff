"""The `sgpo` command. It imports a command's code only when that command runs, so `--help` is instant."""

import argparse
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sgpo_core.collector import postpone_full_collections
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.grade import Verdict
from sgpo_core.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sgpo", description="Reinforcement learning on verifiable rewards, planned from a difficulty profile."
    )
    parser.add_argument("--version", action="version", version=version("sgpo"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, function: str, summary: str, under: Any = commands) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = under.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(function=function)
        if function.startswith("recipes:"):
            command.add_argument("recipe", nargs="?", help="a built-in name or a TOML file (demo)")
        if name in ("evaluate", "report", "export"):
            command.add_argument("--run", help="a finished run's name or id, in place of its recipe")
        option = command.add_argument
        option("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE", help="change a setting")
        option("--store", type=Path, default=Path("artifacts"), metavar="DIR", help="the artifacts' folder (artifacts)")
        option("--json", action="store_true", help="print one JSON object, and nothing else")
        return command

    run = add("run", "recipes:stages", "profile, plan, train and evaluate, reusing what is cached")
    run.add_argument("--dry-run", action="store_true", help="list the stages and whether each is cached")
    add("profile", "recipes:stages", "sample every problem, and write the difficulty table")
    plan = add("plan", "recipes:stages", "filter and bucket the profiled problems")
    plan.add_argument("--table", metavar="FILE", help="plan from a table of problem_id, successes, samples")
    add("train", "recipes:stages", "train on the plan, phase by phase")
    evaluate = add("evaluate", "recipes:stages", "score the base and the final model, or any other")
    evaluate.add_argument("--model", help="score this folder or hub model as it is, with no profile and no training")

    add("runs", "runs:runs", "list the runs in the store, with their scores")
    rollouts = add("rollouts", "runs:rollouts", "read what the model wrote in training")
    rollouts.add_argument("run", help="a run's name or id")
    rollouts.add_argument("--step", type=count, metavar="N", help="only this step")
    rollouts.add_argument("--problem", help="only the problems with this id, or with this in their text")
    rollouts.add_argument("--verdict", choices=[*map(str, Verdict)], help="only this verdict")
    rollouts.add_argument(
        "--limit", type=count_or_zero, default=20, metavar="N", help="the most to show; 0 is all (20)"
    )
    chat = add("chat", "runs:chat", "ask a run's model questions, one on each line, under its training prompt")
    chat.add_argument("name", nargs="?", metavar="RUN", help="a run's name or id (the newest that has finished)")
    chat.add_argument("--run", help=argparse.SUPPRESS)

    compare = add("compare", "recipes:compare", "run several strategies, seeds or settings, and compare them")
    compare.add_argument("more", nargs="*", metavar="RUN", help="with two or more finished runs, nothing is trained")
    compare.add_argument("--run", action="append", default=[], dest="runs", help="the same as a RUN")
    compare.add_argument("--strategies", metavar="A,B", help="values of plan.strategy (the recipe's)")
    compare.add_argument("--seeds", type=count, default=1, metavar="N", help="seeds for each (1)")
    compare.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B", help="values of any setting")
    compare.add_argument("--target", type=float, metavar="SCORE", help="report the FLOPs that reach this avg@k")
    distill = add("distill", "recipes:stages", "teach a student the trained model's shortest right answers")
    distill.add_argument("--student", metavar="MODEL", help="a folder or a hub name (distill.student)")
    merge = add("merge", "recipes:stages", "merge a tuned model with its origin, as far as it keeps reasoning")
    merge.add_argument("--tuned", metavar="MODEL", help="a folder or a hub name (merge.tuned)")
    merge.add_argument("--alpha", type=float, help="the share of the change to keep, with no search (merge.alpha)")
    add("report", "recipes:without_a_flow", "write the HTML report of a finished run")
    estimate = add("estimate", "recipes:estimate", "what a recipe will cost, and how to lay it out")
    estimate.add_argument("--cluster", metavar="NAME", help="h100, h200, a100, or local for this machine as measured")
    estimate.add_argument("--gpus", type=count, metavar="N", help="GPUs in all")
    estimate.add_argument("--nodes", type=count, metavar="N", help="the nodes that they are in")
    estimate.add_argument("--answer-tokens", type=count, metavar="N", help="an answer's mean length, if you know it")

    serve = add("serve", "serve:serve", "start Prefect's server and UI, and serve the deployments")
    serve.add_argument("--port", type=int, default=4200, help="the port on 127.0.0.1 (4200)")
    serve.add_argument("--limit", type=count, default=1, help="how many runs may go at once (1)")
    serve.add_argument("--pool", metavar="NAME", help="leave the runs to the workers of this Prefect work pool")
    doctor = add("doctor", "recipes:doctor", "check this machine, the model and the data for a recipe")
    doctor.add_argument("--smoke", action="store_true", help="also run two real steps, a sync and a resume")
    init = add("init", "init:init", "write a short recipe for a problem file and this machine")
    init.add_argument("file")
    init.add_argument("--model", help="a folder or a hub name (one that suits this machine)")
    init.add_argument("--to", "--out", type=Path, default=Path("recipe.toml"), metavar="FILE", help="(recipe.toml)")
    add("data", "data:data", "show how a problem file is read").add_argument("file")
    add("grade", "grade:grade", "grade JSON Lines of {answer, completion}").add_argument("file")

    export = add("export", "recipes:export", "write a run's final model, LoRA adapter, difficulty table or plan")
    export.add_argument(
        "--what", choices=("model", "adapter", "table", "plan"), default="model", help="what to write (model)"
    )
    export.add_argument(
        "--checkpoint", choices=("last", "best"), default="last", help="best is by held-out score (last)"
    )
    export.add_argument("--to", "--out", type=Path, required=True, metavar="PATH", help="a new folder or Parquet file")

    summary = "list, inspect, check and clean the store"
    actions = commands.add_parser("artifacts", help=summary).add_subparsers(dest="action", required=True)
    add("ls", "artifacts:ls", "list the artifacts with their sizes and ages", under=actions)
    show = add("show", "artifacts:show", "show an artifact, its lineage, and why it was made", under=actions)
    show.add_argument("name", help="kind/key, a key, or the start of either")
    add("verify", "artifacts:verify", "check every file against its manifest", under=actions)
    gc = add("gc", "artifacts:gc", "remove what no running or kept run needs", under=actions)
    gc.add_argument("--dry-run", action="store_true", help="list what would be removed")
    gc.add_argument("--keep-runs", type=count, metavar="N", help="keep only the newest N runs (all)")
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def count_or_zero(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must be at least 0")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    postpone_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = build_parser().parse_args(argv)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            from sgpo_core.engines.ray.job import run_job

            return run_job(arguments.store, lambda: _run_command(arguments))
        return _run_command(arguments)
    except SgpoError as error:
        print(f"sgpo: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("sgpo: stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _require_recipe(arguments: argparse.Namespace) -> None:
    """Where a run may take its place."""
    from sgpo_core.config.load import builtin_recipes

    if not ("run" in arguments and (named := arguments.recipe)):
        return
    if arguments.run:
        raise InputError("Give either a recipe or --run, since a run has its own settings.")
    if named not in (recipes := builtin_recipes()) and not Path(named).expanduser().exists():
        raise InputError(
            f"There is no recipe {named!r}. Give a TOML file, a run after --run, or one of: {', '.join(recipes)}."
        )


def _run_command(arguments: argparse.Namespace) -> int:
    if "recipe" in arguments:
        _require_recipe(arguments)
        arguments.named, arguments.recipe = arguments.recipe, arguments.recipe or "demo"
    # Libraries print too, and standard output is for the result alone.
    with redirect_stdout(sys.stderr):
        result, shown = resolve_name(f"sgpo.flows.subcommands.{arguments.function}")(arguments)
    if arguments.json:
        print(json.dumps(result), flush=True)
    else:
        from sgpo.flows.terminal import plain_console, print_all

        print_all(shown, plain_console())
    return 0 if result.get("ok", True) else 1
