from functools import partial
from types import SimpleNamespace

from vllm_engines.in_process import start_sampler

from sgpo_core.modeling.model import ModelSpec
from sgpo_core.rollout.sample_queue import LocalQueue
from sgpo_core.rollout.sampler import Decoding, Request
from support.episodes import check_log_probs
from support.learners import make_learner
from support.plain import LONG_PROMPT, logprob_gap, plain_model
from support.ranks import sample_on
from support.stops import check_stop_strings


def test_the_learners_log_probs_are_vllms_over_several_turns(caller):
    learner = make_learner(caller / "model", max_tokens=25, objective="pos_neg")
    queue = LocalQueue(start_sampler(ModelSpec(str(caller / "model")), kv_cache_memory_bytes=2**27))
    check_log_probs(SimpleNamespace(queue=queue, start_training=lambda *_: None, update=learner.update), caller)


def test_stop_strings_end_an_answer_where_they_do_on_the_torch_sampler(tiny):
    check_stop_strings(partial(sample_on, start_sampler(ModelSpec(str(tiny())), kv_cache_memory_bytes=2**27)), tiny())


def test_a_users_own_drafts_are_counted_and_keep_the_log_probs_through_a_sync(tiny):
    """This build has real kernels that check drafts, but not the speculator that takes earlier answers."""
    own = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    sampler = start_sampler(ModelSpec(str(tiny())), kv_cache_memory_bytes=2**27, speculative_config=own)
    for version in (0, 1):
        sampler.load_weights((model := plain_model(tiny(seed=version))).named_parameters(), version)
        rollouts = sample_on(sampler, [Request(LONG_PROMPT, range(4))], Decoding(24, (), 0.7))
        assert logprob_gap(rollouts, model) < 1e-4 and {own.versions[-1] for own in rollouts} == {version}
        assert sum(own.drafted.rejected.tokens for own in rollouts) > sum(own.drafted.accepted for own in rollouts) > 0
