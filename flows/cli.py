"""The `sgpo` command. It imports a command's code only when that command runs, so `--help` is instant."""

import argparse
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version

from sgpo_core.collector import postpone_full_collections
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.text import printable

COMMANDS = {
    "run": "profile, plan, train and evaluate, reusing what is cached",
    "profile": "sample every problem, and write the difficulty table",
    "plan": "filter and bucket the profiled problems",
    "train": "train on the plan, phase by phase",
    "evaluate": "score the base and the final model, or any other",
    "runs": "list the runs in the store, with their scores",
    "rollouts": "read what the model wrote",
    "chat": "ask a run's model questions, one on each line, under its training prompt",
    "compare": "run several strategies, seeds or settings, and compare them",
    "distill": "teach a student the trained model's shortest right answers",
    "merge": "merge a tuned model with its origin, as far as it keeps reasoning",
    "report": "write the HTML report of a finished run",
    "estimate": "what a recipe will cost, and how to lay it out",
    "serve": "start Prefect's server and UI, and serve the deployments",
    "doctor": "check this machine, the model and the data for a recipe",
    "prove": "make a short real run, and report its times and memory beside the estimate",
    "init": "write a short recipe for a problem file and this machine",
    "data": "show how a problem file, or a recipe's data, is read",
    "grade": "grade JSON Lines of {answer, completion}",
    "export": "write a run's model, adapter, table or plan, or the whole run for a colleague",
    "import": "take a colleague's run or profile into the store",
    "artifacts": "list, inspect, check and clean the store",
}
"""Each is the module of its name in sgpo_core.commands, but for these."""
_MODULES = {"serve": "sgpo.flows.serve", "import": "sgpo_core.commands.importing"}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sgpo", description="Reinforcement learning on verifiable rewards, planned from a difficulty profile."
    )
    parser.add_argument("--version", action="version", version=version("sgpo"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            from sgpo_core.commands.arguments import add_common

            module = import_module(_MODULES.get(name, f"sgpo_core.commands.{name}"))
            module.add_arguments(own)
            add_common(own)
            own.set_defaults(main=module.main)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    postpone_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parse(sys.argv[1:] if argv is None else argv)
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


def _run_command(arguments: argparse.Namespace) -> int:
    from sgpo.flows.launch import run_flow
    from sgpo_core.commands.arguments import Launch
    from sgpo_core.commands.terminal import plain_console, print_all

    # Libraries print too, and standard output is for the result alone.
    with redirect_stdout(sys.stderr):
        if isinstance(output := arguments.main(arguments), Launch):
            output = (result := run_flow(output, arguments)), output.show(result)
    result, shown = output
    if arguments.json:
        print(json.dumps(result), flush=True)
    else:
        print_all(shown, plain_console())
    return 0 if result.get("ok", True) else 1
