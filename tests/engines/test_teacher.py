"""The teacher's term in the advantage."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from sgpo_core.cost.work import Work
from sgpo_core.rl.teaching import Teaching, lessons_beside
from sgpo_core.training import policy
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.objectives import OBJECTIVES
from sgpo_core.training.options import MemoryOptions
from support.learners import assert_gradient, gradients, make_learner
from support.plain import group, on_policy, plain_logprobs, plain_model, plain_table, with_tools, written
from support.tiny import VOCABULARY, save_model

EVERYWHERE, UNSOLVED = Teaching(True, VOCABULARY), Teaching(False, VOCABULARY)


def lessons(groups):
    return lessons_beside([], [*map(EVERYWHERE.marked, groups)])


def exact_kl(student, teacher, prompt, tokens):
    """At each token."""
    own, teachers = (plain_table(model, prompt, tokens) for model in (student, teacher))
    return (own.exp() * (own - teachers.detach())).sum(1)


@pytest.mark.parametrize(("temperature", "choices"), [(1.0, 0), (1.0, 3), (0.8, 3)])
def test_the_expected_gradient_is_that_of_the_exact_reverse_kl(tiny, monkeypatch, temperature, choices):
    """Every answer of two tokens is taught once, and weighs as much as it is likely."""
    monkeypatch.setattr(policy, "TEACHERS_CHOICES", choices)
    student, teacher, prompt = plain_model(tiny()), plain_model(tiny("qwen2", 1)), [1, 2, 3]
    answers = [list(own) for own in product(range(VOCABULARY), repeat=2)]
    chances = iter([plain_logprobs(student, prompt, own, temperature).sum().exp().item() for own in answers])
    monkeypatch.setitem(OBJECTIVES, "dapo", replace(OBJECTIVES["dapo"], normalisation=lambda *_: next(chances)))
    learner = make_learner(tiny(), teacher=str(tiny("qwen2", 1)), teacher_weight=1, temperature=temperature)
    update = learner.update(lessons([group(prompt, answers, [0] * len(answers)).without_logprobs()]), 1)

    exact = 0
    for first in range(VOCABULARY):
        own, teachers = (plain_table(model, prompt, [first, 0], temperature) for model in (student, teacher))
        exact += own[0, first].exp().detach() * (own.exp() * (own - teachers.detach())).sum()
    assert_gradient(learner, student, exact)
    assert update.metrics["loss"] == pytest.approx(exact.item(), rel=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_the_term_adds_to_the_rewards_advantage_on_the_tokens_that_the_policy_wrote(tiny, architecture):
    """The teacher's choices are all the tokens of so small a model, so the term is exact."""
    student, teacher = plain_model(tiny()), plain_model(tiny(architecture, 1))
    groups = [*map(EVERYWHERE.marked, with_tools(on_policy(student)))]
    learner = make_learner(tiny(), MemoryOptions(20), teacher=str(tiny(architecture, 1)), teacher_weight=0.3)
    update = learner.update(groups, 1)

    losses, gaps = [], []
    for own in groups:
        for rollout, advantage in zip(own.rollouts, OBJECTIVES["dapo"].advantage(own), strict=True):
            gaps.append(exact_kl(student, teacher, own.prompt, rollout.tokens)[written(rollout)])
            losses.append(
                0.3 * gaps[-1] - advantage * plain_logprobs(student, own.prompt, rollout.tokens)[written(rollout)]
            )
    assert_gradient(learner, student, torch.cat(losses).mean())
    assert update.metrics["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-5)
    assert update.metrics["taught_tokens"] == len(torch.cat(gaps)) and update.teacher_work.tokens > 0


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_lesson_gives_every_objective_the_teachers_gradient_and_no_rewards(tiny, objective):
    student, teacher = plain_model(tiny()), plain_model(tiny(seed=1))
    learner = make_learner(tiny(), objective=objective, max_tokens=3, teacher=str(tiny(seed=1)), teacher_weight=1)
    learner.update(lessons([group([1, 2], [[3, 4, 5]], [1]).without_logprobs()]), 1)
    assert_gradient(learner, student, exact_kl(student, teacher, [1, 2], [3, 4, 5]).mean())
    assert not any(own.any() for name, own in gradients(learner).items() if name.startswith("value_head"))


def test_each_context_of_an_episode_is_scored_after_its_own_prompt(tiny):
    episode = Completion([3, 4, 7, 8, 5, 9, 6], (), [True, True, False, False, True, False, True], starts=[2])
    learner = make_learner(tiny(), teacher=str(tiny(seed=1)), teacher_weight=1)
    update = learner.update(lessons([Group("", [1, 2], [episode], [0.0], [False])]), 1)
    kl = partial(exact_kl, plain_model(tiny()), plain_model(tiny(seed=1)))
    expected = torch.cat([kl([1, 2], [3, 4]), kl([7, 8], [5, 9, 6])[::2]]).mean().item()
    assert update.metrics["teacher_kl"] == pytest.approx(expected, abs=1e-5)


def test_a_teacher_may_have_more_embeddings_than_the_policy(tiny, tmp_path):
    teacher = save_model(tmp_path, seed=1, vocab_size=VOCABULARY + 8)
    learner = make_learner(tiny(), teacher=str(teacher), teacher_weight=1)
    assert learner.update(lessons(on_policy(plain_model(tiny()))), 1).metrics["teacher_kl"] > 0


def test_where_rewards_rule_the_teacher_costs_nothing_and_changes_nothing(tiny):
    groups = [own for own in on_policy(plain_model(tiny())) if any(own.successes)]
    alone, taught = make_learner(tiny()), make_learner(tiny(), teacher=str(tiny(seed=1)), teacher_weight=1)
    expected, update = alone.update(groups, 1), taught.update([*map(UNSOLVED.marked, groups)], 1)
    assert update == expected and update.teacher_work == Work()
    torch.testing.assert_close(gradients(taught), gradients(alone), atol=0, rtol=0)


def test_a_rollout_is_taught_once_whatever_a_strategy_keeps():
    mixed, unsolved = (EVERYWHERE.marked(group([1], [[2], [3], [4]], own)) for own in ([1, 0, 0], [0, 0, 0]))
    rest = lessons_beside([mixed.only([0, 2])], [mixed, unsolved])
    assert [[rollout.tokens for rollout in own.rollouts] for own in rest] == [[[3]], [[2], [3], [4]]]
    assert not any(own.judged().rollouts for own in rest)


def test_a_token_that_the_teacher_has_no_embedding_for_is_not_put_to_it():
    marked = Teaching(True, 5).marked(group([1], [[4], [2, 5], []], [0, 0, 0]))
    assert [own.taught for own in marked.rollouts] == [True, False, False]
