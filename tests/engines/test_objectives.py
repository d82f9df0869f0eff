"""Each objective against its formula, written out rollout by rollout on a plain model."""

from concurrent.futures import Future
from dataclasses import replace
from math import sqrt
from random import Random
from statistics import fmean

import pytest
import torch
from scipy.optimize import brentq

from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.environment import OneAnswer
from sgpo_core.rl.loop import train
from sgpo_core.rl.sampled_steps import Collector, SampledSteps
from sgpo_core.rl.strategies.dapo import DynamicSampling
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Problem
from sgpo_core.rollout.sampler import Decoding
from sgpo_core.training import advantages
from sgpo_core.training.objectives import OBJECTIVES
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.learners import assert_gradient, gradients, make_learner
from support.plain import (
    awkward_groups,
    group,
    on_policy,
    plain_logprobs,
    plain_model,
    plain_table,
    with_tools,
    written,
)
from support.ranks import engines_for
from support.runs import all_steps, run
from support.tiny import EOS, tokenizer


def clipped(ratio, advantage, low, high):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def formula(name, model, start, groups):
    rollouts = sum(len(g.rollouts) for g in groups)
    tokens = sum(written(r).sum() for g in groups for r in g.rollouts)
    loss = 0
    for g in groups:
        rewards = torch.tensor(g.rewards)
        for rollout, reward in zip(g.rollouts, rewards, strict=True):
            new, old = (plain_logprobs(m, g.prompt, rollout.tokens)[written(rollout)] for m in (model, start))
            change = new - old.detach()
            centred = reward - rewards.mean()
            standard = (centred / rewards.std(correction=0)).nan_to_num()
            others = reward - (rewards.sum() - reward) / (len(rewards) - 1)
            loss += {
                "dapo": clipped(change.exp(), standard, 0.2, 0.28).sum() / tokens,
                "grpo": clipped(change.exp(), standard, 0.2, 0.2).mean() / rollouts,
                "dr_grpo": clipped(change.exp(), centred, 0.2, 0.2).sum() / (rollouts * 32),
                "rloo": clipped(change.sum().exp(), others, 0.2, 0.2) / rollouts,
                "gspo": clipped(change.mean().exp(), standard, 3e-4, 4e-4) / rollouts,
                "cispo": -(change.exp().clamp(max=5).detach() * standard * new).sum() / tokens,
                "rft": -(reward * new).sum() / tokens,
                "masked_grpo": clipped(change.exp(), standard * reward, 0.2, 0.2).sum() / tokens,
                "pos_neg": clipped(change.exp(), 2 * reward - 1, 0.2, 0.2).sum() / tokens,
            }[name]
    return loss


@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"ppo", "m2po"}))
def test_the_second_update_on_a_batch_follows_the_formula(tiny, name):
    start, moved = plain_model(tiny("qwen2")), plain_model(tiny("qwen2"))
    groups = with_tools(on_policy(start))
    once, twice = (make_learner(tiny("qwen2"), objective=name, lr=2e-3, updates_per_batch=n) for n in (1, 2))
    once.update(groups, 1)
    moved.load_state_dict(dict(once.weights()))
    assert_gradient(once, start, formula(name, start, start, groups))
    metrics = twice.update(groups, 1).metrics
    assert_gradient(twice, moved, formula(name, moved, start, groups))
    assert (metrics["clip_fraction"] > 0) or name in ("rft", "cispo")


@pytest.mark.parametrize("micro_batch_tokens", [25, 1024])
@pytest.mark.parametrize(("spread", "clips"), [(0.1, False), (0.3, True), (2.0, True)])
def test_m2po_clips_just_enough_to_bring_the_whole_steps_second_moment_down(tiny, micro_batch_tokens, spread, clips):
    model, noise = plain_model(tiny("qwen2")), Random(0)
    groups = with_tools(
        replace(g, rollouts=[replace(r, logprobs=[p + noise.gauss(0, spread) for p in r.logprobs]) for r in g.rollouts])
        for g in on_policy(model)
    )
    parts = []
    for g in groups:
        rewards = torch.tensor(g.rewards)
        for r, advantage in zip(
            g.rollouts, ((rewards - rewards.mean()) / rewards.std(correction=0)).nan_to_num(), strict=True
        ):
            new = plain_logprobs(model, g.prompt, r.tokens)
            parts.append(torch.stack([new, new - torch.tensor(r.logprobs), advantage.expand(len(new))])[:, written(r)])
    new, drift, advantage = torch.cat(parts, 1)
    drift, advantage = drift.detach(), advantage.detach()
    moved = drift * advantage > 0
    assert (drift[moved].square().mean() > 0.04) == clips
    limit = brentq(lambda cap: drift[moved].square().clamp(max=cap).mean() - 0.04, 0, 99) if clips else torch.inf
    kept = ~(moved & (drift**2 > limit))

    learner = make_learner(tiny("qwen2"), MemoryOptions(micro_batch_tokens), objective="m2po")
    metrics = learner.update(groups, 1).metrics
    assert_gradient(learner, model, -(kept * drift.exp().clamp(max=2) * advantage * new).mean())
    assert metrics["clip_fraction"] == pytest.approx((~kept).sum() / (advantage != 0).sum())


@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"ppo", "m2po"}))
def test_each_token_gets_its_own_importance_weight(tiny, name):
    """With one update a batch, every objective is a weighted log-likelihood."""
    model, prompt, completions = plain_model(tiny("qwen2")), [1, 2], [[3, 4, 5], [6, 7]]
    ratios = [torch.tensor([0.25, 1.0, 8.0]), torch.tensor([1.5, 0.5])]
    logprobs = [plain_logprobs(model, prompt, tokens) for tokens in completions]
    sampled = [(own - ratio.log()).tolist() for own, ratio in zip(logprobs, ratios, strict=True)]
    learner = make_learner(tiny("qwen2"), objective=name)
    learner.update([group(prompt, completions, [1, 0], sampled)], 1)
    right, wrong = ((own * ratio.clamp(max=2)).sum() for own, ratio in zip(logprobs, ratios, strict=True))
    gain = {
        "dapo": (right - wrong) / 5,
        "grpo": (right / 3 - wrong / 2) / 2,
        "dr_grpo": (right - wrong) / 2 / (2 * 32),
        "rloo": (right - wrong) / 2,
        "gspo": (right / 3 - wrong / 2) / 2,
        "cispo": (right - wrong) / 5,
        "rft": right / 5,
        "masked_grpo": right / 5,
        "pos_neg": (right - wrong) / 5,
    }
    assert_gradient(learner, model, -gain[name])


@pytest.mark.parametrize(
    ("warmup_steps", "step", "share"), [(4, 1, 0.25), (4, 3, 0.75), (4, 4, 1), (4, 5, 1), (1, 1, 1), (0, 1, 1)]
)
def test_the_rate_rises_evenly_from_the_first_step_to_the_end_of_the_warm_up(tiny, warmup_steps, step, share):
    """Adam's first update moves each weight by its rate, whatever the step's number."""
    start, learner = plain_model(tiny()), make_learner(tiny(), lr=1e-3, warmup_steps=warmup_steps)
    assert learner.update(awkward_groups(), step).metrics["lr"] == pytest.approx(share * 1e-3)
    change = dict(learner.weights())["model.norm.weight"] - start.model.norm.weight
    assert change.abs().max().item() == pytest.approx(share * 1e-3, rel=1e-2)


@pytest.mark.parametrize(
    ("schedule", "floor", "progress", "share"),
    [("constant", 0, 0.9, 1), ("linear", 0, 0.25, 0.75), ("cosine", 0, 1 / 3, 0.75), ("cosine", 0.2, 0.5, 0.6)],
)
def test_the_rate_falls_with_the_runs_progress(tiny, schedule, floor, progress, share):
    learner = make_learner(tiny(), lr=1e-3, warmup_steps=2, lr_schedule=schedule, min_lr_ratio=floor)
    assert learner.update(awkward_groups(), 1, progress).metrics["lr"] == pytest.approx(share * 1e-3 / 2)


def test_a_later_mini_batch_is_clipped_against_the_weights_before_the_first(tiny):
    start, moved = plain_model(tiny("qwen2")), plain_model(tiny("qwen2"))
    groups = with_tools(on_policy(start))
    first, both = (make_learner(tiny("qwen2"), lr=4e-3, mini_batches=n) for n in (1, 2))
    alone = first.update(groups[::2], 1)
    moved.load_state_dict(dict(first.weights()))
    update = both.update(groups, 1)
    assert_gradient(both, moved, formula("dapo", moved, start, groups[1::2]))
    assert both.updates == 2 and update.metrics["clip_fraction"] > 0
    second = first.update(groups[1::2], 2)
    assert update.work.tokens == alone.work.tokens + second.work.tokens * 4 / 3
    assert update.metrics["trained_tokens"] == alone.metrics["trained_tokens"] + second.metrics["trained_tokens"]


def test_kl_and_entropy_give_groups_without_advantage_a_gradient(tiny):
    learner, reference, moved = make_learner(tiny("qwen2"), kl=0.5, entropy=0.1), *map(plain_model, [tiny("qwen2")] * 2)
    learner.update(awkward_groups(), 1)
    moved.load_state_dict(dict(learner.weights()))
    learner.update([group([1, 2], [[3, 4, 5], [3, 4, 5]], [0, 0])], 2)
    table = plain_table(moved, [1, 2], [3, 4, 5])
    gap = plain_logprobs(reference, [1, 2], [3, 4, 5]).detach() - table[range(3), [3, 4, 5]]
    assert_gradient(learner, moved, (0.5 * (gap.exp() - gap - 1) + 0.1 * (table.exp() * table).sum(-1)).mean())


def test_ppo_follows_its_formula_with_both_clips_at_work(tiny):
    """Values start at 0, so a token's advantage, and its return, is the reward times 0.5 for each token after it."""
    options = {"objective": "ppo", "lr": 4e-3, "gae_lambda": 0.5, "value_clip": 0.02, "value_weight": 0.7}
    start, moved, head = plain_model(tiny("qwen2")), plain_model(tiny("qwen2")), torch.nn.Linear(64, 1)
    groups = with_tools(on_policy(start))
    once, twice = (make_learner(tiny("qwen2"), **options, updates_per_batch=n) for n in (1, 2))
    once.update(groups, 1)
    moved.load_state_dict(dict(once.weights()))
    head.load_state_dict({name: dict(once.optimizer_state())[f"value_head.{name}"] for name in ("weight", "bias")})
    assert twice.update(groups, 1).metrics["clip_fraction"] > 0
    losses, bounded = [], []
    for g in groups:
        for rollout, reward in zip(g.rollouts, g.rewards, strict=True):
            own = written(rollout)
            target = reward * 0.5 ** torch.arange(own.sum()).flip(0)
            ratio = (plain_logprobs(moved, g.prompt, rollout.tokens) - torch.tensor(rollout.logprobs)).exp()[own]
            hidden = moved.model(torch.tensor([[*g.prompt, *rollout.tokens]])).last_hidden_state
            value = head(hidden[0, len(g.prompt) - 1 : -1])[own, 0]
            free, held = (value - target) ** 2, (value.clamp(-0.02, 0.02) - target) ** 2
            losses.append(clipped(ratio, target, 0.2, 0.2) + 0.7 * torch.maximum(free, held) / 2)
            bounded.append(held > free)
    assert torch.cat(bounded).any()
    assert_gradient(twice, moved, torch.cat(losses).mean())
    torch.testing.assert_close(gradients(twice)["value_head.weight"], head.weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("critic_lr", "moved"), [(None, 1e-3), (3e-2, 3e-2)])
def test_the_critic_has_its_own_rate(tiny, critic_lr, moved):
    """Adam's first step moves each weight by its rate."""
    start, learner = plain_model(tiny()), make_learner(tiny(), objective="ppo", lr=1e-4, critic_lr=critic_lr)
    learner.update(on_policy(start), 1)
    assert dict(learner.optimizer_state())["value_head.bias"].item() == pytest.approx(moved, rel=1e-2)
    change = dict(learner.weights())["model.norm.weight"] - start.model.norm.weight
    assert change.abs().max().item() == pytest.approx(1e-4, rel=1e-2)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_one_success_gets_the_root_of_the_rest(size):
    first, *rest = advantages.standardised(group([0], [[0]] * size, [1] + [0] * (size - 1)))
    assert [first, *rest] == pytest.approx([sqrt(size - 1)] + [-1 / sqrt(size - 1)] * (size - 1))


def test_generalised_advantages():
    assert advantages.generalised([0.2, 0.5, 0.4], 1.0, 0.5) == pytest.approx([0.3 - 0.05 + 0.15, -0.1 + 0.3, 0.6])


def graded_exactly(attempt):
    result = Future()
    result.set_result(Grade(Verdict.of(attempt.finished and attempt.completion == attempt.gold), attempt.completion))
    return result


@pytest.mark.parametrize("name", OBJECTIVES)
def test_reward_rises(recipe, tmp_path, name):
    text, steps, numbers = tokenizer(), 40, Random(0).sample(range(100, 1000), 640)
    plan = FixedPlan([(f"?{number}", 8) for number in numbers], len(numbers) // steps)

    def problem(question):
        return Problem(question, text.encode(question), gold=question[-1])

    with engines_for(recipe.with_name("model"), tmp_path) as engines:
        engines.start_training(UpdateOptions(lr=3e-4, max_tokens=3, objective=name), None, 0)
        collect = Collector(problem, OneAnswer(text, graded_exactly), engines.queue, Decoding(3, (EOS,)), 0)
        trained = train(SampledSteps(plan, collect, range(1, steps + 1)), engines)
        rewards = [fmean(each.reward for each in step.trajectories) for step in trained]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2


def test_a_run_trains_with_the_objective_that_it_names(recipe, finished):
    steps = all_steps(run(recipe, finished, "train.objective=ppo", "train.max_steps=2", command="train"))
    assert steps["value_loss"].min() > 0


def test_dynamic_sampling_fills_a_batch_with_mixed_groups_within_its_rounds():
    mixed, flat = group([0], [[0], [0]], [1, 0]), group([0], [[0], [0]], [0, 0])
    source = DynamicSampling([(str(n), 2) for n in range(20)], batch_prompts=2, max_rounds=3)
    seen = [(source.next(), source.observe(groups))[1] for groups in ([mixed, flat], [mixed, mixed], *[[flat] * 2] * 3)]
    assert seen == [None, [mixed, mixed], None, None, []]
    assert source.state == {"position": 10}


def test_a_problem_drawn_twice_in_a_step_gets_fresh_samples():
    assert [draw.first_index for draw in FixedPlan([("a", 2), ("b", 2), ("a", 4)], 3).next()] == [0, 0, 2]
