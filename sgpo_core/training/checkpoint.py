"""Writes a learner's state while training goes on. Each rank writes its own share of the files."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from sgpo_core.modeling.adapter_files import write_adapter
from sgpo_core.modeling.tensor_files import WHOLE, File, files_of, write_files
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import ADAPTER


def save(
    learner: Learner, weights: Path | None, optimizer: Path | None, *, in_background: bool, base_name: str = ""
) -> Future[None]:
    """The learner may change once this returns. Writing in the background takes a copy of its share in host memory.

    Under LoRA, `weights` gets the merged model and the folder ADAPTER. With None, `optimizer` gets that folder.
    """
    holder, writer = weights or optimizer, learner.writer
    assert holder and (weights or learner.options.lora_rank), "only adapters can be saved without the weights"
    if learner.options.lora_rank:
        save_adapter(learner, holder / ADAPTER, base_name)
    parts: list[tuple[Path, Iterable[File]]] = []
    if weights:
        parts.append((weights, files_of("model", learner.master_weights(), WHOLE, writer, in_background)))
    if optimizer:
        metadata = {"updates": learner.updates}
        parts.append((optimizer, files_of("optimizer", learner.optimizer_state(), metadata, writer, in_background)))

    def write_all() -> None:
        for folder, files in parts:
            write_files(folder, files)

    if in_background:
        parts = [(folder, list(files)) for folder, files in parts]
        thread = ThreadPoolExecutor(1, "checkpoint")
        written = thread.submit(write_all)
        thread.shutdown(wait=False)
        return written
    write_all()
    done: Future[None] = Future()
    done.set_result(None)
    return done


def save_adapter(learner: Learner, folder: Path, base_name: str = "") -> None:
    # Gathering a tensor takes every rank.
    matrices = list(learner.adapters())
    if learner.writer.rank == 0:
        write_adapter(folder, matrices, learner.options.lora_alpha, base_name)
