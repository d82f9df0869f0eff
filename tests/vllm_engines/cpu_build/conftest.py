"""A third party's build of an earlier vLLM, whose kernels really run on a CPU."""

import pytest
import torch
from vllm_engines.in_process import become_rank


@pytest.fixture(scope="session", autouse=True)
def _rank(tmp_path_factory):
    become_rank(tmp_path_factory.mktemp("rank"))
    # It patches the classes that its Transformers backend runs, and then expects this of every instance.
    torch.nn.Module.do_not_compile = True
