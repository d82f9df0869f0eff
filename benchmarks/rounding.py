"""What an export in bfloat16 does to a score: `python benchmarks/rounding.py [STORE]`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

from sgpo_core.commands.evaluate import evaluate_model
from sgpo_core.commands.export import cached_run, export
from sgpo_core.commands.run import run
from sgpo_core.commands.session import Session
from sgpo_core.stages.log import Silent
from sgpo_core.stages.model_source import find_model
from sgpo_core.store.migrations import open_store


def weights(folder: str | Path) -> dict:
    return {name: own for file in Path(folder).glob("*.safetensors") for name, own in load_file(file).items()}


def main(store: Path) -> None:
    for overrides in (["train.lr=1e-5"], ["train.lr=1e-6"], ["train.lora_rank=16"]):
        session = Session(open_store(store), Silent(), title=overrides[0], recipe="quickstart")
        settings = session.settings(overrides)
        base, final = (own["avg"] for own in run(session, settings)["scores"])
        with TemporaryDirectory() as folder:
            export(cached_run(session, settings, "model"), "model", Path(folder), dtype="bfloat16")
            [rounded] = evaluate_model(session, session.settings([f"model={folder}"]))["scores"]
            before, after = weights(find_model(settings.model).with_weights()), weights(folder)
            moved = sum(int((own != before[name]).sum()) for name, own in after.items())
            share = moved / sum(own.numel() for own in after.values())
        scores = f"base {base:.3f}, float32 {final:.3f}, bfloat16 {rounded['avg']:.3f}"
        print(f"{overrides[0]}: {scores}; {share:.1%} of the rounded weights differ from the base's", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
