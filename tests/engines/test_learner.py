from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.qwen3 import modeling_qwen3

from sgpo_core.cost.shape import read_shape
from sgpo_core.errors import SgpoError
from sgpo_core.modeling import attention, cpu
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.training import logprobs
from sgpo_core.training.checkpoint import Saver
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.options import MemoryOptions
from sgpo_core.training.packing import FILLER, Example, micro_batches
from support.learners import gradients, make_learner, state
from support.plain import awkward_groups, group, padded_dapo_loss, plain_logprobs, plain_model, with_tools
from support.ranks import sample_on
from support.tiny import ARCHITECTURES, VOCABULARY


def assert_plain_gradient(folder, memory, device="cpu", groups=None):
    groups = groups or awkward_groups()
    learner, plain = make_learner(folder, memory, device, temperature=0.8), plain_model(folder)
    update = learner.update(groups, 1)
    loss = padded_dapo_loss(plain, groups, 0.8)
    loss.backward()
    expected = {name: own.grad for name, own in plain.named_parameters() if own.grad is not None}
    torch.testing.assert_close(gradients(learner), expected, atol=2e-6, rtol=1e-4, check_device=False)
    assert update.metrics["loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert update.metrics["grad_norm"] == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), 1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("path", ["whole, through oneDNN", "chunked logits in small micro-batches", "checkpointing"])
def test_the_gradient_is_that_of_a_plain_padded_batch(tiny, monkeypatch, architecture, path):
    if "oneDNN" in path:
        monkeypatch.setattr(cpu, "_SMALLEST_REORDERED", 1)
    else:
        monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 7 * VOCABULARY)
    memory = MemoryOptions(20 if "small" in path else 1024, path == "checkpointing")
    assert_plain_gradient(tiny(architecture), memory)


@pytest.mark.parametrize(("architecture", "checkpointing"), [("qwen3", True), ("gemma3-multimodal", False)])
def test_compiled_operators_give_the_plain_gradient(tiny, traced, architecture, checkpointing):
    with torch.profiler.profile() as recorded:
        assert_plain_gradient(tiny(architecture), MemoryOptions(20, checkpointing, compile=True))
    assert sum(event.name == "CompiledFunctionBackward" for event in recorded.events()) > 20
    assert not hasattr(modeling_qwen3.apply_rotary_pos_emb, "get_compiler_config"), "transformers is left as it was"


def test_generated_kernels_in_bfloat16_are_as_close_to_float32_as_the_plain_operators(tiny):
    def gradient(precision, compiles):
        learner = make_learner(tiny("qwen3"), MemoryOptions(20, True, compile=compiles), precision=precision)
        learner.update(awkward_groups(), 1)
        return torch.cat([own.flatten() for own in gradients(learner).values()])

    exact = gradient("float32", False)
    plain, compiled = ((gradient("bfloat16", compiles) - exact).norm() for compiles in (False, True))
    assert compiled < 1.5 * plain < 0.1 * exact.norm()


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_tokens_that_the_policy_did_not_write_are_context_only(tiny, architecture):
    assert_plain_gradient(tiny(architecture), MemoryOptions(), groups=with_tools(awkward_groups()))


def test_the_log_counts_only_what_the_policy_wrote(tiny):
    rollouts = [Completion([3, 4, 5], [-1, 0, -2], [True, False, True]), Completion([6], [0], [False])]
    metrics = make_learner(tiny()).update([Group("a", [1], rollouts, [1, 0], [True, False])], 1).metrics
    gap = plain_logprobs(plain_model(tiny()), [1], [3, 4, 5])[[0, 2]] - torch.tensor([-1, -2])
    assert (metrics["trained_tokens"], metrics["logprob_gap"]) == pytest.approx((2, gap.abs().mean().item()), 1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_cuda(tiny, architecture):
    assert_plain_gradient(tiny(architecture), MemoryOptions(), "cuda")
    both = [make_learner(tiny(architecture), None, "cuda", precision) for precision in ("float32", "bfloat16")]
    for learner in both:
        learner.update(awkward_groups(), 1)
    flat = [torch.cat([g.flatten() for g in gradients(learner).values()]) for learner in both]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize("architecture", ["qwen3", "mistral-window"])
@pytest.mark.parametrize("torch_version", ["2.11", "2.13"])
def test_the_variable_length_kernel_gets_the_right_sequences(tiny, monkeypatch, architecture, torch_version):
    """The kernel itself is CUDA's alone. This stands in for it, by its documented meaning."""

    def kernel(q, k, v, offsets, _, longest, __, *, scale, window_size, enable_gqa=False):
        assert longest == offsets.diff().max()
        assert enable_gqa == (q.shape != k.shape)
        place = torch.arange(len(q))
        sequence, behind = torch.bucketize(place, offsets, right=True), place[:, None] - place
        left, right = (len(q) if size < 0 else size for size in window_size)
        visible = (sequence[:, None] == sequence) & (behind <= left) & (behind >= -right)
        return attention._attend(q[None], k[None], v[None], visible, scale)[0]

    def older_kernel(*arguments, scale, window_size):
        return kernel(*arguments, scale=scale, window_size=window_size)

    monkeypatch.setattr(attention, "_has_flash_kernel", lambda q: True)
    monkeypatch.setattr(attention, "varlen_attn", older_kernel if torch_version == "2.11" else kernel)
    assert_plain_gradient(tiny(architecture), MemoryOptions())


def test_a_step_with_no_signal_touches_nothing(tiny):
    learner = make_learner(tiny(), weight_decay=0.1)
    learner.update(awkward_groups(), 1)
    before = state(learner)
    update = learner.update([group([1], [[2], [3]], [0, 0]), group([1], [[2]] * 3, [0.1] * 3)], 2)
    assert (update.metrics["trained_tokens"], update.work.tokens, learner.updates) == (0, 0, 1)
    torch.testing.assert_close(state(learner), before, atol=0, rtol=0)


def test_a_rollout_that_the_verifier_failed_on_is_no_evidence(tiny):
    failed = replace(group([1], [[2], [3], [4]], [1, 1, 0]), unjudged=frozenset({2}))
    assert make_learner(tiny()).update([failed], 1).metrics["trained_tokens"] == 0


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_nothing_that_is_not_finite_reaches_the_weights(tiny, fault):
    learner = make_learner(tiny())
    before = state(learner)
    if fault == "gradient":
        next(learner._policy.parameters()).register_hook(lambda gradient: gradient * torch.inf)
    sampled = [[torch.nan if fault == "loss" else -1.0], [-1.0]]
    with pytest.raises(SgpoError, match=f"{fault} is not finite"):
        learner.update([group([1], [[2], [3]], [1, 0], sampled)], 1)
    torch.testing.assert_close(state(learner), before, atol=0, rtol=0)


def test_bfloat16_products_keep_updates_that_bfloat16_weights_would_lose(tiny):
    learner = make_learner(tiny(), precision="bfloat16", lr=1e-6)
    before = state(learner)["model.norm.weight"]
    learner.update(awkward_groups(), 1)
    assert (state(learner)["model.norm.weight"] - before).abs().mean() == pytest.approx(1e-6, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"objective": "ppo"}, {"objective": "ppo", "critic": True}])
def test_a_resumed_learner_takes_the_same_next_step(tiny, tmp_path, options):
    options = options | ({"critic": str(tiny("qwen2"))} if "critic" in options else {})
    first, second = make_learner(tiny(), **options), make_learner(tiny(), **options)
    first.update(awkward_groups(0), 1)
    written = Saver(first).save(tmp_path, tmp_path, in_background=True)
    first.update(awkward_groups(1), 2)
    written.result()
    second.load(tmp_path, tmp_path)
    second.update(awkward_groups(1), 2)
    torch.testing.assert_close(state(second), state(first), atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_lora_trains_adapters_alone_and_merges_them(tiny, architecture):
    learner = make_learner(tiny(architecture), MemoryOptions(activation_checkpointing=True), lora_rank=2, lr=1e-2)
    learner.update(awkward_groups(), 1)
    assert all("lora_" in name for name in gradients(learner))
    merged, base = plain_model(tiny(architecture)), plain_model(tiny(architecture))
    assert not merged.load_state_dict(dict(learner.weights()), strict=False).unexpected_keys
    own = learner._policy([Example([1, 2], [3, 4, 5], [], 0, 0, 0)], torch.device("cpu")).logprobs
    torch.testing.assert_close(plain_logprobs(merged, [1, 2], [3, 4, 5]), own, atol=1e-5, rtol=0)
    assert (plain_logprobs(base, [1, 2], [3, 4, 5]) - own).abs().max() > 0.01


@pytest.mark.parametrize("options", [{}, {"kl": 0.1}, {"updates_per_batch": 2}])
def test_the_ledger_agrees_with_torchs_flop_counter(tiny, options):
    shape, learner = read_shape(str(tiny("qwen2"))), make_learner(tiny("qwen2"), **options)
    sampler = TorchSampler(load_model(ModelSpec(str(tiny("qwen2")))))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work = learner.update(awkward_groups(), 1).work
    assert shape.flops(work) == pytest.approx(counter.get_total_flops(), rel=0.05)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        rollouts = sample_on(sampler, [Request([1, 2, 3], range(8)), Request([1, 4], range(4))], Decoding(12, (0,)))
    assert sum(shape.flops(rollout.work) for rollout in rollouts) == pytest.approx(counter.get_total_flops(), rel=0.05)


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=8)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=20), st.integers(1, 40), st.integers(1, 4))
def test_micro_batches_hold_each_example_once_within_the_budget(pairs, budget, ranks):
    examples = [Example(prompt, completion, [], number, 1, 1) for number, (prompt, completion) in enumerate(pairs)]
    batches = micro_batches(examples, budget, ranks)
    assert len(batches) % ranks == 0
    assert sorted(e.reward for batch in batches for e in batch if e is not FILLER) == list(range(len(pairs)))
    for batch in batches:
        inputs = [example.inputs for example in batch]
        tree = PrefixTree.of(inputs)
        assert [tree.tokens[path].tolist() for path in tree.paths] == inputs
        assert len(tree.tokens) == len({tuple(tokens[: end + 1]) for tokens in inputs for end in range(len(tokens))})
        assert len(tree.tokens) <= budget or len(batch) == 1


def test_micro_batches_are_balanced_over_ranks():
    examples = [Example([number], [0] * 10, [], 0, 1, 1) for number in range(12)]
    assert [len(batch) for batch in micro_batches(examples, budget=1000, ranks=4)] == [3, 3, 3, 3]


def test_a_gpu_takes_logits_in_chunks_of_over_a_thousand_rows_and_plans_no_attention():
    assert logprobs.chunk_rows(152064, torch.device("cuda")) > 1024 > logprobs.chunk_rows(152064, torch.device("cpu"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
