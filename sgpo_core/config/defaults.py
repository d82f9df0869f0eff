"""The engines' defaults, which the estimate reads too. The engines import this, so it needs no pydantic."""

from typing import NamedTuple

CHUNK_LOGITS, CUDA_CHUNK_LOGITS = 2**26, 2**28
"""The most logits that the learner holds at once. Each chunk reads the head's whole weight and gradient, and a GPU
hides that only behind more than a thousand rows."""

MAX_SAMPLES = 256
VLLM_GPU_SAMPLES = 512
"""The most samples in one of vLLM's passes on a GPU. It captures no CUDA graph for a larger batch."""

DRAFT_TOKENS = 5
CPU_FULL_BATCH, GPU_FULL_BATCH = 10, 256
"""With this many tokens, a pass waits for its arithmetic rather than for the weights, so no draft pays."""

# The KV cache. On a CPU its size is fixed, which also keeps the batches, and so the results, repeatable.
TORCH_CPU_CACHE_BYTES, VLLM_CPU_CACHE_BYTES = 4 * 2**30, 2**30
TORCH_CACHE_SHARE = 0.7
"""Of a GPU's free memory."""

# vLLM's share of a GPU's memory. A learner's weights, gradients and moments stay while vLLM is awake.
VLLM_SHARE_BESIDE_LEARNER, VLLM_SHARE_ALONE = 0.5, 0.85


class LearnerDefaults(NamedTuple):
    """For the `resources` settings of the same names."""

    precision: str
    micro_batch_tokens: int
    activation_checkpointing: bool


CPU_LEARNER, CUDA_LEARNER = LearnerDefaults("float32", 640, False), LearnerDefaults("bfloat16", 16384, True)


def draft_length(rows: int, most: int, full_batch: int) -> int:
    """Where all rows get drafts of one length, as in vLLM."""
    return max(0, min(most, full_batch // rows - 1))
