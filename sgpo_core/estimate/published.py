"""Published figures for the built-in recipes and the models that `sgpo init` picks, so that neither needs a network."""

from typing import Any

from sgpo_core.estimate.drafting import DraftGains

_SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"


def model_config(family: str, *sizes: int, tied: bool = False) -> dict[str, Any]:
    named = zip([*_SIZES.split(), "max_position_embeddings"], sizes, strict=True)
    return {"model_type": family, "tie_word_embeddings": tied, **dict(named)}


_QWEN_1_5B = "qwen2", 28, 1536, 8960, 12, 2, 128, 151936
MODELS = {
    "Qwen/Qwen2.5-Math-7B": model_config("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 4096),
    "Qwen/Qwen2.5-Math-1.5B": model_config(*_QWEN_1_5B, 4096, tied=True),
    "Qwen/Qwen2.5-1.5B-Instruct": model_config(*_QWEN_1_5B, 32768, tied=True),
    "Qwen/Qwen3-4B-Instruct-2507": model_config("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 262144, tied=True),
    "Qwen/Qwen3-32B": model_config("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960),
    "Qwen/Qwen3-30B-A3B": model_config("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, 40960)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "HuggingFaceTB/SmolLM2-135M-Instruct": model_config("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, tied=True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": model_config("llama", 32, 960, 2560, 15, 5, 64, 49152, 8192, tied=True),
}

# The sGPO paper's 7B profile, by successes of 8. It gives 3 to 6 and 7 to 8 as totals, which are spread evenly here.
PROFILE = (5306, 2081, 1587, 965, 964, 964, 964, 643, 642)
# An answer's mean length as a share of its limit: a guess, and the least and the most in NeMo RL's runs on maths.
ANSWER_SHARE, EXTREME_ANSWER_SHARES = 0.5, (0.25, 0.8)
# A 1.5B model's answers to GSM8K, as benchmarks/drafts.py replays them.
DRAFT_GAINS = DraftGains(
    alone=(1.0, 1.26, 1.37, 1.41, 1.43, 1.45, 1.45, 1.46, 1.46),
    known=(1.0, 1.49, 1.74, 1.87, 1.95, 2.0, 2.03, 2.05, 2.06),
)

PROBLEMS = {
    "BytedTsinghua-SIA/DAPO-Math-17k": sum(PROFILE),  # The English ones.
    "Maxwell-Jia/AIME_2024": 30,
    "MathArena/aime_2025": 30,
    "MathArena/aime_2026": 30,
    "MathArena/hmmt_feb_2025": 30,
}
