"""`sgpo init FILE`: a first recipe for a problem file."""

from argparse import Namespace

from sgpo.flows.terminal import Output
from sgpo_core.commands.init import write_recipe
from sgpo_core.store.store import Store


def init(arguments: Namespace) -> Output:
    result = write_recipe(arguments.file, arguments.to, Store(arguments.store), arguments.model, arguments.overrides)
    notes = [f"Note: {note}" for note in result["notes"]]
    steps = [f"  {command}" for command in result["next"]]
    return result, [result["text"], *notes, f"Wrote {result['recipe']}. To check it, see its cost and train:", *steps]
