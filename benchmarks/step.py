"""One training step of 8 prompts and 8 rollouts each, beside TRL's GRPOTrainer.

Both sides get the same model, prompts, answer limit, learning rate and rewards. The demo task has its real rewards.
On GSM8K, which this model rarely solves, rewards are assigned so that all or half of the groups are mixed; TRL does
the same work either way. Both sides warm up with one step on the demo task. On GSM8K, where a step takes minutes,
each side's first step is timed, after a short update, so that Adam's moments are in memory as in any later step.
"""

import argparse
import tempfile
from statistics import fmean
from time import perf_counter

from common import GSM8K, matmul_flops_per_second, measure, model_folder, peak_gb, report, token_ids, workload

PROMPTS, GROUP, LR = 8, 8, 2e-5
STEPS = {"demo": (1, 3), "gsm8k": (0, 1)}
"""Warm-up and timed steps."""


def rewards_for(task, mixed_share, texts, finished, golds):
    """Flat over a step's rollouts, group by group."""
    if task == "gsm8k":
        return [float(place % 2 and place // GROUP < mixed_share * PROMPTS) for place in range(len(texts))]
    from sgpo_core.config.reward import VerifierSettings
    from sgpo_core.rewards.grade import Attempt
    from sgpo_core.rewards.grader import Grader
    from sgpo_core.rewards.verifier import Verifier

    with Grader(Verifier.find(VerifierSettings(extract="lenient"))) as grader:
        return [float(grade.verdict == "right") for grade in grader.grade(map(Attempt, texts, golds, finished))]


def ours(task, mixed_share, settings):
    from concurrent.futures import Future

    from transformers import AutoTokenizer

    from sgpo_core.config.load import load_settings
    from sgpo_core.cost.shape import read_shape
    from sgpo_core.engines.hardware import choose_layout
    from sgpo_core.engines.layout import Base
    from sgpo_core.engines.local import LocalEngines
    from sgpo_core.rewards.grade import Grade, Verdict
    from sgpo_core.rl.environment import OneAnswer
    from sgpo_core.rl.loop import train
    from sgpo_core.rl.sampled_steps import Collector, SampledSteps
    from sgpo_core.rl.strategies.sources import FixedPlan
    from sgpo_core.rl.trajectory import Problem
    from sgpo_core.rollout.sampler import Decoding
    from sgpo_core.training.groups import Completion, Group
    from sgpo_core.training.options import UpdateOptions

    folder, (warm, timed) = model_folder(), STEPS[task]
    chats, golds, max_tokens = workload(task, PROMPTS * (warm + timed))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts, decoding = token_ids(tokenizer, chats), Decoding(max_tokens, (tokenizer.eos_token_id,))
    engines = LocalEngines(
        choose_layout(load_settings("demo", settings).resources, 0, False), Base(folder, 8192), "cpu"
    )
    engines.start_training(UpdateOptions(LR, max_tokens), None, 0)
    if not warm:
        engines.update([Group("", prompts[0], [Completion([n] * 9, []) for n in (1, 2)], [1, 0], [True, False])], 0)

    def shape(groups, step):
        drawn = [each for group in groups for each in group]
        texts, finished = [each.text for each in drawn], [each.finished for each in drawn]
        rewards = iter(rewards_for(task, mixed_share, texts, finished, [each.problem.gold for each in drawn]))
        return [[each.with_grade(Grade(Verdict.of(bool(next(rewards))), None)) for each in group] for group in groups]

    # Both trainers get their rewards from `rewards_for`, so the environment's grade is not used.
    ungraded = Future()
    ungraded.set_result(Grade(Verdict.NO_ANSWER, None))
    problems = {str(row): Problem(str(row), prompt, gold=golds[row]) for row, prompt in enumerate(prompts)}
    collect = Collector(problems.get, OneAnswer(tokenizer, lambda _: ungraded), engines.queue, decoding, 0, shape)
    source = FixedPlan([(str(row), GROUP) for row in range(len(prompts))], PROMPTS)
    ends, steps = [perf_counter()], []
    for step in train(SampledSteps(source, collect, range(1, warm + timed + 1)), engines):
        ends.append(perf_counter())
        steps.append(step)
    steps, peak = steps[warm:], peak_gb()
    update_seconds = sum(step.seconds["update"] for step in steps)
    report(
        seconds=(ends[-1] - ends[warm]) / timed,
        update_seconds=update_seconds / timed,
        length=fmean(each.length for step in steps for each in step.trajectories),
        mixed=fmean(group.mixed for step in steps for group in step.batch),
        update_flops_per_second=sum(read_shape(folder).flops(step.update.work) for step in steps) / update_seconds,
        matmul_flops_per_second=matmul_flops_per_second(),
        peak_gb=peak,
    )


def trl(task, micro_batch):
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    folder, (warm, timed) = model_folder(), STEPS[task]
    chats, golds, max_tokens = workload(task, PROMPTS * (warm + timed))
    tokenizer, starts, ends, lengths = AutoTokenizer.from_pretrained(folder), [], [], []

    def reward(completions, completion_ids, gold, **_):
        lengths.append(fmean(map(len, completion_ids)))
        finished = [ids[-1] == tokenizer.eos_token_id for ids in completion_ids]
        return rewards_for(task, 1.0, [chat[0]["content"] for chat in completions], finished, gold)

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, **__):
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            optimizer.zero_grad()

        def on_step_begin(self, *_, **__):
            starts.append(perf_counter())

        def on_step_end(self, *_, **__):
            ends.append(perf_counter())

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
            num_generations=GROUP,
            max_completion_length=max_tokens,
            max_steps=warm + timed,
            learning_rate=LR,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
        )
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rows = Dataset.from_dict({"prompt": chats, "gold": golds})
        GRPOTrainer(model, reward, config, rows, processing_class=tokenizer, callbacks=[Clock()]).train()
    report(seconds=(ends[-1] - starts[warm]) / timed, length=fmean(lengths[warm:]), peak_gb=peak_gb())


def compare(task, micro_batches, settings):
    peers = {size: measure(__file__, "--side", "trl", "--task", task, "--micro-batch", size) for size in micro_batches}
    for size, peer in peers.items():
        print(
            f"{task}, TRL at micro-batch {size}: "
            f"{peer['seconds']:.1f} s, {peer['peak_gb']:.1f} GB, length {peer['length']:.1f}"
        )
    best = min(peers.values(), key=lambda peer: peer["seconds"])
    for share in (1.0, 0.5) if task == "gsm8k" else (1.0,):
        own = measure(__file__, "--side", "ours", "--task", task, "--mixed", share, "--set", *settings)
        rate, limit = own["update_flops_per_second"], own["matmul_flops_per_second"]
        print(
            f"{task}, sgpo with {own['mixed']:.0%} of groups mixed: {own['seconds']:.1f} s, {own['peak_gb']:.1f} GB, "
            f"length {own['length']:.1f}: {best['seconds'] / own['seconds']:.2f}x TRL's best speed in "
            f"{own['peak_gb'] / best['peak_gb']:.0%} of its memory. The update takes {own['update_seconds']:.1f} s at "
            f"{rate / 1e9:.0f} GFLOP/s, {rate / limit:.0%} of a large product's {limit / 1e9:.0f}.",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", choices=("ours", "trl"), help="measure one side only")
    parser.add_argument("--task", choices=STEPS)
    parser.add_argument("--mixed", type=float, default=1.0)
    parser.add_argument("--micro-batch", type=int, nargs="+", help="TRL's, of which the fastest counts")
    parser.add_argument("--set", nargs="*", default=[], metavar="resources.KEY=VALUE", help="for sgpo")
    options = parser.parse_args()
    if options.side == "ours":
        ours(options.task, options.mixed, options.set)
    elif options.side == "trl":
        trl(options.task, options.micro_batch[0])
    else:
        for name in [options.task] if options.task else STEPS:
            if name == "gsm8k" and not GSM8K.exists():
                print("Skipping GSM8K: set GSM8K to the path of its test.jsonl.")
            else:
                compare(name, options.micro_batch or {"demo": (8, 16, 32), "gsm8k": (2, 4, 8)}[name], options.set)
