"""The estimate's seconds a step, beside those that were measured: by other trainers on H100s, and by sgpo on CPUs.

    python benchmarks/estimate.py

Each row is estimated as it was run, with that trainer's layout and passes. The share of an H100's peak that the
estimate uses is the one that makes the largest error of the dense rows least. So that no row vouches for itself, the
last column estimates each of them with the share that fits the others.
"""

from dataclasses import dataclass, replace

from sgpo_core.estimate import roofline
from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.cluster import COMPUTE_SHARE, Cluster, cpu_cluster, preset_cluster
from sgpo_core.estimate.forecast import forecast
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.published import MODELS, model_config
from sgpo_core.estimate.workload import BatchShape, Models, PhaseShape, Workload

LLAMA_8B = model_config("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072)
SMOL = MODELS["HuggingFaceTB/SmolLM2-135M-Instruct"]


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    models: Models
    batch: BatchShape
    layout: Parallelism
    cluster: Cluster
    samples: bool = True
    scores_again: bool = False
    """Whether the trainer recomputes the old log-probs of its first mini-batch too, which sgpo does not."""

    @property
    def kind(self):
        return "cpu" if not self.cluster.gpus else "experts" if self.models.policy.experts else "dense"

    def estimated(self, share=COMPUTE_SHARE):
        device = self.cluster.device
        cluster = replace(self.cluster, device=replace(device, flops=device.flops * share / COMPUTE_SHARE))
        # That pass costs as much as the same share of a reference's.
        more = self.scores_again / self.models.mini_batches
        models = replace(self.models, reference=self.models.reference + more)
        if not self.samples:
            return sum(part.seconds for part in roofline.training(models, self.batch, self.layout, cluster))
        phase = PhaseShape(self.name, 1, self.batch, 1, self.batch)
        workload = Workload(models, (), (phase,), (), self.batch.prompt_tokens + self.batch.answers.at(1))
        return forecast(workload, self.layout, cluster).stage_seconds["train"]

    def error(self, share=COMPUTE_SHARE):
        return self.estimated(share) / self.seconds - 1


def nemo(name, config, gpus, stale, mean, seconds, **degrees):
    """NeMo RL 0.5: docs/about/performance-summary.md and examples/configs/recipes/llm/performance/ in NVIDIA-NeMo/RL.

    A step has 64 prompts with 32 rollouts each, and trains on all of them in four mini-batches, after a reference pass
    and one for the old log-probs. Megatron shares no prompt, and the rows' tokens a second imply prompts of about 120.
    """
    pool = gpus // 2 if stale else gpus
    schedule, share = ("asynchronous", 0.8) if stale else ("hybrid", 0.6)
    layout = Parallelism(pool, pool, schedule, zero=1, micro_batch_tokens=4096, sampler_share=share, max_samples=1024)
    models = Models(read_architecture(config), reference=True, mini_batches=4)
    batch = BatchShape(2048, 1, 120, Lengths.assumed(mean, 4096 - 120))
    name = f"NeMo RL, {name}, {'one step stale' if stale else 'on-policy'}"
    cluster = preset_cluster("h100", gpus, None)
    return Row(name, seconds, models, batch, replace(layout, **degrees), cluster, scores_again=True)


def prime(name, gpus, tokens, seconds, lora_rank=None):
    """prime-rl: benchmarks/baselines/ in PrimeIntellect-ai/prime-rl. Its trainer alone, on two sequences a GPU."""
    layout = Parallelism(gpus, gpus, zero=3 * (gpus > 1), checkpointing=True, micro_batch_tokens=tokens + 1)
    models = Models(read_architecture(MODELS["Qwen/Qwen3-4B-Instruct-2507"]), lora_rank=lora_rank)
    batch, cluster = BatchShape(2 * gpus, 1, 1, Lengths.of([tokens])), preset_cluster("h100", gpus, 1)
    return Row(f"prime-rl, Qwen3-4B, {name}, {tokens:,} tokens", seconds, models, batch, layout, cluster, samples=False)


def sgpo(layers, prompts, prompt_tokens, tokens, seconds):
    """From "Memory" in docs/measurements.md: sampling and the update, on two cores."""
    layout = Parallelism(micro_batch_tokens=640, element_bytes=4, fused=False, vllm=False)
    models = Models(read_architecture(SMOL | {"num_hidden_layers": layers}))
    batch = BatchShape(prompts, 8, prompt_tokens, Lengths.of([tokens]))
    return Row(f"sgpo, {prompts} prompts, {tokens} tokens", seconds, models, batch, layout, cpu_cluster(1, cores=2))


_32B = {"tensor": 4, "pipeline": 4, "sequence": True, "sampler_tensor": 4}
ROWS = [
    nemo("Llama-3.1-8B", LLAMA_8B, 16, False, 1019, 92.8, pipeline=2, checkpointing=True),
    nemo("Llama-3.1-8B", LLAMA_8B, 16, True, 1123, 64.8, checkpointing=True),
    nemo("Qwen3-32B", MODELS["Qwen/Qwen3-32B"], 32, False, 3251, 376, **_32B),
    nemo("Qwen3-32B", MODELS["Qwen/Qwen3-32B"], 64, True, 3252, 200, **_32B),
    nemo("Qwen3-30B-A3B", MODELS["Qwen/Qwen3-30B-A3B"], 32, False, 3196, 198, expert=8, sampler_tensor=2),
    # These two are the files' `step_time`. Their `throughput` implies 10.1 and 36.2 s, so in both it covers about
    # five and a half seconds that are no part of the update.
    prime("RL", 8, 16384, 4.69),
    prime("RL", 8, 65536, 30.29),
    prime("supervised", 8, 16384, 16 * 16384 / 49717),
    prime("LoRA", 8, 16384, 16 * 16384 / 48719, lora_rank=16),
    prime("LoRA", 1, 16384, 2 * 16384 / 6229, lora_rank=16),
    sgpo(4, 4, 32, 32, 1.5 + 4.9),
    sgpo(4, 40, 32, 32, 9.8 + 31.0),
    sgpo(4, 4, 320, 320, 15.1 + 43.8),
]
DENSE = [row for row in ROWS if row.kind == "dense"]


def fitted_share(rows):
    return min(
        (percent / 100 for percent in range(25, 56)), key=lambda share: max(abs(row.error(share)) for row in rows)
    )


if __name__ == "__main__":
    print("| run | GPUs | measured, s | estimated, s | error | fitted without it |\n" + "|---" * 6 + "|")
    for row in ROWS:
        held_out = f"{row.error(fitted_share(set(DENSE) - {row})):+.0%}" if row in DENSE else ""
        seconds = f"{row.seconds:.1f} | {row.estimated():.1f} | {row.error():+.0%}"
        print(f"| {row.name} | {row.cluster.gpus} | {seconds} | {held_out} |")
    print(f"\nThe share that fits is {fitted_share(DENSE):.0%}, and the estimate uses {COMPUTE_SHARE:.0%}.")
