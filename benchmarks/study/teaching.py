"""A task's teacher in the hands of `sgpo distill` and of TRL: `python benchmarks/study/teaching.py TASK WAY`.

`distill` fine-tunes on the teacher's right answers. `trl` takes as many steps with TRL's on-policy distillation as with
sgpo's, on the same number of problems and at the same rate. Nothing else should be running, since it is timed.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter

import polars as pl
from catalogue import TASKS
from run import TAUGHT
from runs import newly_solved

from sgpo_core.commands.distill import distill
from sgpo_core.commands.evaluate import evaluate_model
from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings
from sgpo_core.evaluation.moves import moves
from sgpo_core.pipeline.run import up_to_training
from sgpo_core.pipeline.setup import UserFiles
from sgpo_core.problems import messages_for
from sgpo_core.stages.grades import GRADES
from sgpo_core.stages.log import Silent
from sgpo_core.store.migrations import open_store


def scored(session, settings, model):
    """Its avg@8 and pass@8, and what it solves of the problems that the base model does not."""
    session = replace(session, files=UserFiles())
    results = [
        evaluate_model(session, settings.model_copy(update={"model": str(own)})) for own in (settings.model, model)
    ]
    grades = (pl.read_parquet(Path(own["stages"][-1]["path"], GRADES)) for own in results)
    [score] = results[1]["scores"]
    return {"avg": score["avg"], "pass": score["pass_at"]["8"], "solved": newly_solved(moves(*grades, 0.75))[0]}


def by_text(session, settings, teacher, seed):
    """The teacher's one answer to a problem is likely to be right, and so the cheapest."""
    own = settings.distill.model_copy(update={"student": settings.model, "teacher": "base", "samples": 1})
    sft = settings.sft.model_copy(update={"lr": settings.train.lr, "batch_pairs": settings.train.batch_prompts})
    data = settings.data.model_copy(update={"eval": (), "seed": seed})
    changes = {"model": str(teacher), "distill": own, "sft": sft, "data": data, "teacher": type(settings.teacher)()}
    result = distill(session, settings.model_copy(update=changes))
    return {"GFLOPs": result["flops"]["executed"] / 1e9, **scored(session, settings, result["model"])}


def by_sgpo(session, settings, teacher, seed):
    with session.opened(settings, "train", redo="train") as (setup, cache):
        folder = up_to_training(setup, cache).folder(cache.shelf)
        seconds = session.results(setup, cache).steps["seconds"].sum()
    return {"seconds": seconds, **scored(session, settings, folder)}


def by_trl(session, settings, teacher, seed):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DistillationConfig, DistillationTrainer

    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    problems = [json.loads(line)["problem"] for line in Path(settings.data.train).read_text().splitlines()]
    prompts = [messages_for(own, None, settings.prompt) for own in problems] if tokenizer.chat_template else problems
    student, teacher = (AutoModelForCausalLM.from_pretrained(own, dtype="float32") for own in (settings.model, teacher))
    with TemporaryDirectory() as scratch:
        config = DistillationConfig(
            scratch,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=settings.train.batch_prompts,
            max_completion_length=settings.sampling.max_tokens,
            max_steps=settings.train.max_steps,
            learning_rate=settings.train.lr,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
            seed=seed,
        )
        trainer = DistillationTrainer(student, teacher, config, Dataset.from_dict({"prompt": prompts}), None, tokenizer)
        started = perf_counter()
        trainer.train()
        seconds = perf_counter() - started
        trainer.save_model(scratch)
        return {"seconds": seconds, **scored(session, settings, scratch)}


WAYS = {"distill": [by_text], "trl": [by_sgpo, by_trl]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--folder", type=Path, default=Path("build/study"))
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="such as train.lr or data.limit")
    arguments = parser.parse_args()
    task, folder = TASKS[arguments.task], arguments.folder.absolute() / arguments.task
    task.prepare_teacher(folder)
    session, teacher = Session(open_store(folder / "store"), Silent()), folder / "teacher"
    shared = [*task.settings(folder, "test"), *(own.replace("TEACHER", str(teacher)) for own in TAUGHT["teacher"])]
    print("The teacher:", scored(session, load_settings("demo", shared), teacher))
    for way in WAYS[arguments.way]:
        seeded = ((seed, load_settings("demo", [*shared, f"seed={seed}", *arguments.set])) for seed in task.seeds)
        rows = [way(session, settings, teacher, seed) for seed, settings in seeded]
        print(way.__name__, {name: round(fmean(row[name] for row in rows), 3) for name in rows[0]}, flush=True)
