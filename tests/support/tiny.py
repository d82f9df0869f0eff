"""Tiny models of our own making, and a task that they can learn in seconds."""

import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

CHARACTERS = "0123456789 +?"
EOS = len(CHARACTERS)
VOCABULARY = EOS + 3

_COMMON = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 512}
_GATED = _COMMON | {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _GATED | _WINDOW | {"global_head_dim": 64, "final_logit_softcapping": 4.0, "pad_token_id": EOS + 1}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
_QWEN35 = _GATED | {"layer_types": ["linear_attention", "full_attention"]}
_QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
ARCHITECTURES = {
    "llama": ("llama", _GATED | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GATED),
    "qwen3": ("qwen3", _GATED),
    "gpt2": ("gpt2", _COMMON),
    "mistral-window": ("mistral", _GATED | {"sliding_window": 5}),
    "qwen2-window": ("qwen2", _GATED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3-moe": ("qwen3_moe", _GATED | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True}),
    "mixtral": ("mixtral", _GATED | {"num_local_experts": 4, "intermediate_size": 64}),
    "glm4-moe": ("glm4_moe", _GATED | _EXPERTS | {"n_routed_experts": 4}),
    "gemma3": ("gemma3_text", _GATED | _WINDOW),
    "gemma3-multimodal": ("gemma3_text", _GATED | _WINDOW),
    "olmo3": ("olmo3", _GATED | _WINDOW),
    "smollm3": ("smollm3", _GATED | {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", _GATED),
    # It caps its attention scores and logits, so it takes the plain path.
    "gemma2": ("gemma2", _GATED | {"final_logit_softcapping": 2.0, "pad_token_id": None}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-multimodal": ("gemma4_text", _GEMMA4),
    "qwen3.5": ("qwen3_5_text", _QWEN35),
    "qwen3.5-multimodal": ("qwen3_5_text", _QWEN35),
    "gpt-oss": (
        "gpt_oss",
        _GATED | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
}
PADDED = [name for name in ARCHITECTURES if name.startswith(("gemma2", "gemma4", "qwen3.5", "gpt-oss"))]
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_MULTIMODAL = {
    "gemma3-multimodal": ("gemma3", _ENCODER | {"image_size": 32, "patch_size": 2}),
    "gemma4-multimodal": ("gemma4", _ENCODER | {"num_key_value_heads": 1, "position_embedding_size": 8}),
    "qwen3.5-multimodal": ("qwen3_5", _ENCODER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "patch_size": 2}),
}


def tokenizer():
    vocabulary = {token: index for index, token in enumerate([*CHARACTERS, "<eos>", "<end>", "<unk>"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", unk_token="<unk>", additional_special_tokens=["<end>"]
    )


def save_model(folder, architecture="llama", seed=0, **changes):
    """Random weights, large enough that attention and position matter."""
    model_type, shape = ARCHITECTURES[architecture]
    ids = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "bos_token_id": None, "initializer_range": 0.1}
    config = AutoConfig.for_model(model_type, **({"pad_token_id": None} | shape | ids | changes))
    torch.manual_seed(seed)
    if architecture in _MULTIMODAL:
        whole, encoder = _MULTIMODAL[architecture]
        config = AutoConfig.for_model(whole, text_config=config.to_dict(), vision_config=encoder)
    model = (AutoModelForImageTextToText if architecture in _MULTIMODAL else AutoModelForCausalLM).from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.uniform_(0.5, 1.5)
    for name, parameter in model.named_parameters():
        # Gemma 4 does not scale its attention scores, and leaves it to this norm to keep them moderate.
        if model_type == "gemma4_text" and name.endswith("q_norm.weight"):
            parameter.data /= len(parameter) ** 0.5
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_guesser(folder, seed=0, **changes):
    """Answers "?417" with one digit and stops. The gold is the last digit, which it gives about a third of the time."""
    model = AutoModelForCausalLM.from_pretrained(save_model(folder, seed=seed, initializer_range=0.02, **changes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(60):
        digits = torch.randint(10, (128, 3))
        knows = torch.rand(128) < digits[:, 2] / 12
        answer = digits[:, 2].where(knows, torch.randint(10, (128,)))
        tokens = torch.column_stack(
            [torch.full((128,), CHARACTERS.index("?")), digits, answer, torch.full((128,), EOS)]
        )
        model(tokens, labels=tokens.masked_fill(torch.arange(6) < 4, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def save_problems(path, numbers):
    path.write_text("".join(json.dumps({"problem": f"?{n:03}", "answer": str(n % 10)}) + "\n" for n in numbers))
    return path


def save_recipe(folder):
    """A whole run of about a dozen steps."""
    folder.mkdir(exist_ok=True)
    recipe = folder / "tiny.toml"
    recipe.write_text(f"""
model = '{save_guesser(folder / "model")}'
data.train = '{save_problems(folder / "train.jsonl", range(100, 1000, 11))}'
data.eval = ['{save_problems(folder / "test.jsonl", range(105, 1000, 33))}']
prompt.template = "{{problem}}"
sampling.max_tokens = 3
reward.extract = "lenient"
plan.strategy = "sgpo"
train = {{ lr = 3e-4, batch_prompts = 8 }}
eval.top_p = 1.0
resources.gpus = 0
""")
    return recipe
