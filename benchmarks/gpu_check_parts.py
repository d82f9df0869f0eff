"""The parts that gpu_check.py runs. Each prints what it found, and exits with a message if that is wrong."""

import random
import sys
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from transformers import AutoModelForCausalLM, Qwen2Config

from sgpo_core.config.defaults import CUDA_LEARNER, DRAFT_TOKENS
from sgpo_core.cost.shape import read_shape
from sgpo_core.engines.host import host_faults
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.local import LocalEngines
from sgpo_core.estimate.published import MODELS
from sgpo_core.modeling.attention import IMPLEMENTATION
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.environment import OneAnswer
from sgpo_core.rl.loop import train
from sgpo_core.rl.sampled_steps import Collector, SampledSteps
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Problem
from sgpo_core.rollout.drafts import spelled
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.training.checkpoint import Saver
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend

SHAPES = {"1.5b": MODELS["Qwen/Qwen2.5-Math-1.5B"], "7b": MODELS["Qwen/Qwen2.5-Math-7B"]}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
# Dense bfloat16, from the makers' data sheets, by the names that the SXM cards report.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989, "NVIDIA A100-SXM4-80GB": 312}
LEARNING_STEPS = 60
COMPILING = Layout("cuda", memory=MemoryOptions(compile=True))
WINS = [True, False] * 4
"""A group's verdicts, which give advantages of 1 and -1."""


@dataclass(frozen=True)
class Bench:
    folder: str
    device: str
    tiny: bool
    peak_tflops: float | None
    seed: int = 0

    @property
    def spec(self):
        return ModelSpec(self.folder, self.device, "bfloat16")

    @property
    def memory(self):
        on_gpu, (_, tokens, checkpointing) = self.device != "cpu", CUDA_LEARNER
        compiles = on_gpu and not host_faults(COMPILING)
        return MemoryOptions(tokens, checkpointing, compile=compiles, spend_spare_memory=on_gpu)

    def model(self, sizes, dtype, **changes):
        """With random weights. The folder gets its config."""
        torch.manual_seed(self.seed)
        config = Qwen2Config(**sizes | (SMALL if self.tiny else {}) | changes)
        config.save_pretrained(self.folder)
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=IMPLEMENTATION).eval()

    def measure(self, what, tokens, run):
        """`run` returns the counts of what it computed."""
        cuda = self.device.startswith("cuda")
        if cuda:
            torch.cuda.synchronize(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        started, works = perf_counter(), run()
        if cuda:
            torch.cuda.synchronize(self.device)
        seconds, shape = perf_counter() - started, read_shape(self.folder)
        tflops = sum(map(shape.flops, works)) / seconds / 1e12
        figures = [f"{tokens / seconds:,.0f} tokens/s", f"{tflops:.3g} TFLOP/s executed"]
        figures += [f"{tflops / self.peak_tflops:.1%} of peak"] if self.peak_tflops else []
        figures += [f"peak memory {torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB"] if cuda else []
        print(f"{shape.parameters:,} parameters, {what}: {', '.join(figures)}")


class Recording(TorchBackend):
    def step(self, lr):
        self.gradient = flat_gradient(self.module.model)
        return super().step(lr)


class WithoutOptimizer(TorchBackend):
    def step(self, lr):
        self.module.zero_grad()
        return 0.0


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()


def random_tokens(rng, count):
    return rng.choices(range(SMALL["vocab_size"]), k=count)


def group(prompt, completions):
    return Group("problem", prompt, completions, [float(win) for win in WINS], WINS)


def check_update(bench):
    """The packed bfloat16 gradient, against transformers' own float32 pass over one rollout at a time."""
    rng, unit = random.Random(bench.seed), 4 if bench.tiny else 40
    windows = {"use_sliding_window": True, "sliding_window": 2 * unit, "max_window_layers": 2}
    bench.model(SHAPES["1.5b"], torch.bfloat16, num_hidden_layers=4, **windows).save_pretrained(bench.folder)
    shared, sampler = random_tokens(rng, unit), TorchSampler(load_model(bench.spec))
    groups = []
    for prompt in (shared + random_tokens(rng, length) for length in (1, unit, 3 * unit)):
        [drawn] = sample_all(
            LocalQueue(sampler), [Request(prompt, [rng.getrandbits(32) for _ in WINS])], Decoding(4 * unit, ())
        )
        cut = ((rollout, rng.randint(1, 4 * unit)) for rollout in drawn)
        groups.append(group(prompt, [Completion(r.tokens[:length], r.logprobs[:length]) for r, length in cut]))

    learner = Learner(
        load_model(bench.spec, torch.float32), bench.spec, UpdateOptions(1e-6, 1024), bench.memory, Recording
    )
    learner.update(groups, 1)
    plain = AutoModelForCausalLM.from_pretrained(bench.folder, dtype=torch.float32, attn_implementation="eager")
    plain.to(bench.device)
    tokens, gap = sum(len(rollout.tokens) for each in groups for rollout in each.rollouts), 0.0
    for each in groups:
        for rollout, win in zip(each.rollouts, WINS, strict=True):
            logits = plain(torch.tensor([each.prompt + rollout.tokens], device=bench.device)).logits[0]
            logprobs = logits[len(each.prompt) - 1 : -1].log_softmax(-1)[range(len(rollout.tokens)), rollout.tokens]
            log_ratio = logprobs - logprobs.new_tensor(rollout.logprobs)
            (log_ratio.exp().sum() * (-1 if win else 1) / tokens).backward()
            gap += log_ratio.detach().abs().sum().item() / tokens
    packed, expected = learner._backend.gradient, flat_gradient(plain)
    error = float((packed - expected).norm() / expected.norm())
    print(f"The packed bfloat16 gradient is {error:.2%} from the plain float32 one (at most 5% passes).")
    print(f"The bfloat16 sampler's log-probs are {gap:.4f} from the plain ones on average (at most 0.05 passes).")
    if not (error <= 0.05 and gap <= 0.05):
        sys.exit("The packed bfloat16 path disagrees with the plain one.")


class Digits:
    """Tokens 0 to 3 are digits, and 4 ends a prompt or an answer."""

    END = 4

    def decode(self, tokens, **_):
        return "".join(map(str, tokens))


def grade(attempt):
    result = Future()
    result.set_result(Grade(Verdict.of(attempt.finished and attempt.completion == attempt.gold), attempt.completion))
    return result


def check_learning(bench):
    """A random model learns to repeat the last of three digits and stop. Any fixed answer earns about a quarter."""
    rng, steps, prompts = random.Random(bench.seed), LEARNING_STEPS, 32
    bench.model(SMALL, torch.float32, vocab_size=Digits.END + 1).save_pretrained(bench.folder)
    plan = FixedPlan([("".join(rng.choices("0123", k=3)), 8) for _ in range(steps * prompts)], prompts)

    def problem(digits):
        return Problem(digits, [*map(int, digits), Digits.END], gold=digits[-1])

    layout = Layout(precision="bfloat16", memory=bench.memory)
    with closing(LocalEngines(layout, Base(bench.folder, context=8), bench.device)) as engines:
        engines.start_training(UpdateOptions(lr=1e-3, max_tokens=2, warmup_steps=5), None, 0)
        collect = Collector(problem, OneAnswer(Digits(), grade), engines.queue, Decoding(2, (Digits.END,)), bench.seed)
        trained = train(SampledSteps(plan, collect, range(1, steps + 1)), engines)
        rewards = [fmean(each.reward for each in step.trajectories) for step in trained]
    means = [fmean(rewards[start : start + 5]) for start in range(0, steps, 5)]
    print(f"Mean reward of each five steps: {' '.join(f'{mean:.2f}' for mean in means)} (a rise of 0.5 passes).")
    if not means[-1] >= means[0] + 0.5:
        sys.exit("The reward did not rise.")


def check_save(bench):
    """A state that is written in the background while the learner goes on, against one that is written at once."""
    rng = random.Random(bench.seed)
    model = bench.model(SHAPES["1.5b"], torch.float32, num_hidden_layers=2, vocab_size=SMALL["vocab_size"])
    groups = [group(random_tokens(rng, 8), [Completion(random_tokens(rng, 8), []) for _ in WINS])]
    learner = Learner(model, bench.spec, UpdateOptions(1e-3, 8), MemoryOptions(), TorchBackend)
    learner.update(groups, 1)
    saver, folders = Saver(learner), [Path(mkdtemp(dir=bench.folder)) for _ in range(2)]
    saver.save(folders[0], folders[0], in_background=False)
    started = perf_counter()
    written = saver.save(folders[1], folders[1], in_background=True)
    print(f"Saving {learner.trained_parameters:,} parameters held training up for {perf_counter() - started:.2f} s.")
    learner.update(groups, 2)
    written.result()
    direct, copied = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in folders)
    if direct != copied:
        sys.exit("The state that was saved in the background differs.")


def measure_learner(size, bench):
    rng, (prompts, prompt_tokens, length) = random.Random(bench.seed), (2, 8, 16) if bench.tiny else (16, 128, 1024)
    # At 7B, AdamW's state fits on no H100. A ZeRO rank also computes on bfloat16 weights, and steps only its share.
    whole = size != "7b"
    model = bench.model(SHAPES[size], torch.float32 if whole else torch.bfloat16)
    learner = Learner(
        model, bench.spec, UpdateOptions(1e-6, length), bench.memory, TorchBackend if whole else WithoutOptimizer
    )
    groups = [
        group(random_tokens(rng, prompt_tokens), [Completion(random_tokens(rng, length), []) for _ in WINS])
        for _ in range(prompts)
    ]
    learner.update(groups[:2], 1)
    # The learner measures this one, and spends the memory that it leaves in the next.
    learner.update(groups, 2)
    what = "a whole update" if whole else "forward and backward passes without an optimizer"
    bench.measure(what, prompts * len(WINS) * length, lambda: [learner.update(groups, 3).work])


def measure_sampler(size, bench):
    rng, (prompts, prompt_tokens, length) = random.Random(bench.seed), (2, 8, 16) if bench.tiny else (32, 128, 512)
    sampler = TorchSampler(bench.model(SHAPES[size], torch.bfloat16))
    requests = [Request(random_tokens(rng, prompt_tokens), [rng.getrandbits(32) for _ in WINS]) for _ in range(prompts)]

    def sample(tokens):
        return [
            each.work for group in sample_all(LocalQueue(sampler), requests, Decoding(tokens, ())) for each in group
        ]

    sample(4)
    rollouts = prompts * len(WINS)
    bench.measure(f"the torch sampler on {rollouts} answers", rollouts * length, partial(sample, length))


def measure_drafts(bench):
    """The model counts upwards however its sums round. It is drafted from a copy with a quarter of the tokens wrong."""
    rng, (batches, prompt_tokens, length) = (
        random.Random(bench.seed),
        ([2], 8, 32) if bench.tiny else ([8, 64], 512, 96),
    )
    model = bench.model(SHAPES["7b"], torch.bfloat16).requires_grad_(False)
    # Embeddings this large outweigh all that the layers add.
    model.lm_head.weight.copy_(model.model.embed_tokens.weight.roll(1, 0))
    model.model.embed_tokens.weight.mul_(1e5)
    sampler = TorchSampler(model, draft_tokens=DRAFT_TOKENS)

    def sample(requests, tokens=length):
        groups = sample_all(queue := LocalQueue(sampler), requests, Decoding(tokens, (), temperature=0.01))
        return [rollout for [rollout] in groups], queue.usage

    for rows in batches:
        requests = [Request(random_tokens(rng, prompt_tokens), [seed]) for seed in range(rows)]
        sample(requests, 8)
        with sampler.without_drafts():
            answers, plain = sample(requests)
        copies = ([token * (rng.random() < 0.75) for token in answer.tokens] for answer in answers)
        answers, drafted = sample(
            [replace(own, earlier=spelled(copy)) for own, copy in zip(requests, copies, strict=True)]
        )
        if (accepted := fmean(answer.drafted.accepted for answer in answers)) < length / 4:
            sys.exit("Too few drafts were accepted.")
        print(
            f"{rows} answers: {length / (length - accepted):.2f} tokens a pass, {drafted.passes} passes of "
            f"{drafted.seconds / drafted.passes * 1e3:.1f} ms against {plain.passes} of "
            f"{plain.seconds / plain.passes * 1e3:.1f} ms, so {plain.seconds / drafted.seconds:.2f} times as fast."
        )


PARTS = {"update": check_update, "learning": check_learning, "save": check_save, "drafts": measure_drafts}
PARTS |= {f"learner-{size}": partial(measure_learner, size) for size in SHAPES}
PARTS |= {f"sampler-{size}": partial(measure_sampler, size) for size in SHAPES}


def main(part, scale, device, peak_tflops):
    device = device or ("cpu" if scale == "tiny" and not torch.cuda.is_available() else "cuda")
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch can use no CUDA device. --tiny tries this check on a CPU.")
    name = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    if device != "cpu" and (faults := host_faults(COMPILING)):
        print("The learner is not compiled.", *faults)
    transformers.utils.logging.disable_progress_bar()
    with TemporaryDirectory(prefix="sgpo-gpu-check-") as folder:
        PARTS[part](Bench(folder, device, scale == "tiny", float(peak_tflops) or PEAK_TFLOPS.get(name)))


if __name__ == "__main__":
    main(*sys.argv[1:])
