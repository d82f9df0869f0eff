from functools import partial
from types import SimpleNamespace

from vllm_engines.in_process import start_sampler

from sgpo_core.modeling.model import ModelSpec
from sgpo_core.rollout.sample_queue import LocalQueue
from support.episodes import check_log_probs
from support.learners import make_learner
from support.ranks import sample_on
from support.stops import check_stop_strings


def test_the_learners_log_probs_are_vllms_over_several_turns(caller):
    learner = make_learner(caller / "model", max_tokens=25, objective="pos_neg")
    queue = LocalQueue(start_sampler(ModelSpec(str(caller / "model")), kv_cache_memory_bytes=2**27))
    check_log_probs(SimpleNamespace(queue=queue, start_training=lambda *_: None, update=learner.update), caller)


def test_stop_strings_end_an_answer_where_they_do_on_the_torch_sampler(tiny):
    check_stop_strings(partial(sample_on, start_sampler(ModelSpec(str(tiny())), kv_cache_memory_bytes=2**27)), tiny())
