"""The memory that samplers take unless told otherwise. The samplers and the estimate both read it here."""

VLLM_SHARE_BESIDE_LEARNER = 0.5
"""Of a GPU. The rest is for the learner's weights, gradients and moments, which stay while vLLM is awake."""
VLLM_SHARE_ALONE = 0.85
"""The rest is room for incoming weights."""
VLLM_CPU_CACHE_BYTES = 2**30
TORCH_CACHE_SHARE = 0.7
"""Of a GPU's free memory."""
TORCH_CPU_CACHE_BYTES = 4 * 2**30
"""Fixed, which keeps the batches, and so the results, repeatable."""
