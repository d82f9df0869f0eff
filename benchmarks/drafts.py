"""What drafts from earlier answers save: `python benchmarks/drafts.py [replay] [sampling] [memory]`.

`replay` runs the drafter over a 1.5B model's recorded answers to 30 GSM8K problems, in the folder that ROLLOUTS names
(from the repository UnitedSnakes/rlvr_behavior_probe_runpod). `sampling` times the torch sampler with and without
drafts. `memory` fills the earlier answers of 200,000 problems.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from common import GSM8K, model_folder, peak_gb, token_ids, workload
from transformers import AutoTokenizer

from sgpo_core.config.defaults import DRAFT_TOKENS
from sgpo_core.estimate.drafting import DraftGains
from sgpo_core.modeling.cpu import reuse_freed_memory
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.rollout.drafts import MOST_ANSWERS, passes_to_draw, spelled
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all
from sgpo_core.rollout.sampler import Decoding, Request, sample_seeds
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.stages.stored_answers import write_answers

ROLLOUTS = Path(os.environ.get("ROLLOUTS", GSM8K.parents[1] / "runs"))
PROBLEMS, ANSWER_TOKENS, TEMPERATURES = 4, 192, (1.0, 0.7)
BATCHES = ((1, 2), (2, 4))
"""Problems that are sampled at once, and the size of their groups."""


def recorded(step, tokenizer):
    """Each problem's question and answers."""
    rows = map(json.loads, (ROLLOUTS / f"gsm8k_rollouts_step{step}.jsonl").read_text().splitlines())
    texts = ([row["question"], *(own["text"] for own in row["rollouts"])] for row in rows)
    return [[*map(spelled, tokenizer(own)["input_ids"])] for own in texts]


def replay(tokenizer):
    early, late = (recorded(step, tokenizer) for step in (100, 300))

    def pairs(answered, known, count, question=True):
        for (asked, *answers), (_, *earlier) in zip(answered, known, strict=True):
            for place, answer in enumerate(answers):
                yield answer, asked * question + "".join((earlier[place + 1 :] + earlier[:place])[:count])

    rows = {f"{count} other answers": pairs(early, early, count) for count in (0, 1, 3, 7)}
    rows |= {"7 answers of step 100, for those of step 300": pairs(late, early, 7)}
    rows |= {"7 other answers, at step 300": pairs(late, late, 7)}
    print("| drafts from | tokens a pass |")
    for name, own in rows.items():
        plain, drafted = np.sum([passes_to_draw(*pair, (0, DRAFT_TOKENS)) for pair in own], axis=0)
        print(f"| {name} | {plain / drafted:.2f} |", flush=True)
    for name, gains in DraftGains.replayed(pairs(early, early, 7, question=False))._asdict().items():
        print(f"The slowest quarter by the draft's length, {name}: {', '.join(f'{own:.2f}' for own in gains)}")


def sampling(tokenizer):
    reuse_freed_memory()
    sampler = TorchSampler(load_model(ModelSpec(model_folder())), draft_tokens=DRAFT_TOKENS)
    prompts = token_ids(tokenizer, workload("gsm8k", PROBLEMS)[0])

    def requests(purpose, size):
        return [Request(own, sample_seeds(0, purpose, 0, str(n), range(size))) for n, own in enumerate(prompts)]

    def sample(batches, temperature):
        queue, decoding = LocalQueue(sampler), Decoding(ANSWER_TOKENS, (tokenizer.eos_token_id,), temperature)
        return [group for batch in batches for group in sample_all(queue, batch, decoding)], queue.usage

    profile, _ = sample([requests("profile", MOST_ANSWERS)], 1.0)
    earlier = ["".join(spelled(own.tokens) for own in group) for group in profile]
    print(
        "| temperature | batch | passes | with drafts | fewer by | seconds | with drafts | faster by | same answers |"
    )
    for temperature in TEMPERATURES:
        for problems, size in BATCHES:
            known = [replace(own, earlier=text) for own, text in zip(requests("train", size), earlier, strict=True)]
            batches = [known[first : first + problems] for first in range(0, PROBLEMS, problems)]
            with sampler.without_drafts():
                plain, before = sample(batches, temperature)
            drafted, after = sample(batches, temperature)
            same = [
                a.tokens == b.tokens for pair in zip(plain, drafted, strict=True) for a, b in zip(*pair, strict=True)
            ]
            figures = (f"{a:,.0f} | {b:,.0f} | {a / b:.2f}" for a, b in zip(before, after, strict=True))
            print(
                f"| {temperature} | {problems} × {size} | {' | '.join(figures)} | {sum(same)} of {len(same)} |",
                flush=True,
            )


def memory(tokenizer, problems=200_000):
    answer = np.random.default_rng(0).integers(150_000, size=1050, dtype=np.int32)
    before, started, answers = peak_gb(), perf_counter(), EarlierAnswers.shared_by(problems)
    for _ in range(MOST_ANSWERS):
        for problem in range(problems):
            answers.add(f"{problem:016x}", answer)
    seconds = perf_counter() - started
    with TemporaryDirectory() as folder:
        write_answers(list(answers.by_problem.items()), Path(folder))
    grown = peak_gb() - before
    print(f"{problems:,} problems keep {answers.room:,} tokens each, added in {seconds:.0f} s.")
    print(f"With a save, they take {grown:.2f} GB at the peak.")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("memory", "replay", "sampling"):
        {"replay": replay, "sampling": sampling, "memory": memory}[name](AutoTokenizer.from_pretrained(model_folder()))
