"""These come last, since the process has no process group left after an engine that refused to start."""

import pytest
from vllm_engines.in_process import start_sampler

from sgpo_core.errors import InputError
from sgpo_core.modeling.model import ModelSpec


def test_a_users_own_drafts_are_refused_where_they_give_wrong_log_probs(tiny):
    """This build's kernels give NaN for many tokens of a pass that has drafts."""
    own = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with pytest.raises(InputError, match=r"changed the log-probs .* Unset resources\.vllm\.speculative_config"):
        start_sampler(ModelSpec(str(tiny())), kv_cache_memory_bytes=2**27, speculative_config=own)
