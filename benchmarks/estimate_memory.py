"""The estimate's memory for an update, beside the peak of sgpo's own learner on a model of the 7B's real shape.

    python benchmarks/estimate_memory.py

The weights are fake tensors, which have sizes but no values, and torch's MemTracker counts what is alive. The learner
is that of one GPU, in bfloat16 and not compiled. ZeRO, vLLM, CUDA's workspaces and fragments are not in either figure.
"""

from unittest.mock import MagicMock, patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoConfig, AutoModelForCausalLM

from sgpo_core.config.defaults import CUDA_CHUNK_LOGITS
from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.cluster import preset_cluster
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.memory import estimate_memory
from sgpo_core.estimate.published import MODELS
from sgpo_core.estimate.workload import BatchShape, Models, PhaseShape, Workload
from sgpo_core.modeling.attention import IMPLEMENTATION
from sgpo_core.modeling.model import ModelSpec
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.packing import Example
from sgpo_core.training.torch_backend import TorchBackend

SEVEN_B = MODELS["Qwen/Qwen2.5-Math-7B"]
PROMPT, ANSWER = 150, 1005
CASES = [(None, True, 16), (32, True, 16), (None, False, 4), (32, False, 4)]
"""The LoRA rank, whether activations are checkpointed, and the answers of the one group in a micro-batch."""


def tracked(config, lora_rank, checkpointing, answers):
    fake, backends = FakeTensorMode(allow_non_fake_inputs=True), []
    with torch.device("meta"):
        dtype = torch.bfloat16 if lora_rank else torch.float32
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=dtype, attn_implementation=IMPLEMENTATION
        ).eval()

    def backend(policy, options):
        # Only the weights are fake. Token ids stay real, since the packing reads them.
        with fake:
            for module in policy.modules():
                for name, own in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                    setattr(module, name, _faked(own, shared))
        backends.append(TorchBackend(policy, options))
        return backends[0]

    shared, options = {}, UpdateOptions(1e-6, ANSWER, lora_rank=lora_rank)
    Learner(model, ModelSpec("", "cpu", "bfloat16"), options, MemoryOptions(2**20, checkpointing), backend)
    [learner] = backends
    batch = [Example([1] * PROMPT, [token] * ANSWER, (), 1, 1, 1) for token in range(answers)]
    # As in any update but the first, and any micro-batch but the first.
    trained = [parameter for parameter in learner.module.parameters() if parameter.requires_grad]
    moments = [torch.zeros_like(parameter) for parameter in trained * 2]
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    tracker = MemTracker()
    # Its figures for each module are slow to keep, and its hooks refuse frozen weights.
    tracker._mod_tracker = MagicMock()
    tracker.track_external(*learner.module.parameters(), *moments, *(parameter.grad for parameter in trained))
    with tracker, patch("sgpo_core.training.logprobs.CHUNK_LOGITS", CUDA_CHUNK_LOGITS):
        with torch.autocast("cpu", torch.bfloat16):
            scores = learner.forward(batch, torch.device("cpu"))
        learner.backward(scores.logprobs.sum())
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def _faked(tensor, shared):
    if tensor not in shared:
        shared[tensor] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if isinstance(tensor, torch.nn.Parameter):
            shared[tensor] = torch.nn.Parameter(shared[tensor], tensor.requires_grad)
    return shared[tensor]


def estimated(config, lora_rank, checkpointing, answers):
    batch, cluster = BatchShape(1, answers, PROMPT, Lengths.of([ANSWER])), preset_cluster("h100", 1, 1)
    models = Models(read_architecture(config), lora_rank=lora_rank)
    workload = Workload(models, (), (PhaseShape("", 1, batch, 1, batch),), (), PROMPT + ANSWER)
    layout = Parallelism(checkpointing=checkpointing, fused=False)
    return estimate_memory(workload, layout, cluster).training - cluster.device.runtime_bytes


if __name__ == "__main__":
    print("| trained | checkpointing | tokens | tracked, GiB | estimated, GiB | error |\n" + "|---" * 6 + "|")
    for case in CASES:
        real, guess = tracked(SEVEN_B, *case), estimated(SEVEN_B, *case)
        names = f"{'LoRA' if case[0] else 'all weights'} | {'yes' if case[1] else 'no'}"
        sizes = f"{real / 2**30:.1f} | {guess / 2**30:.1f} | {guess / real - 1:+.0%}"
        print(f"| {names} | {PROMPT + case[2] * (ANSWER - 1):,} | {sizes} |", flush=True)
