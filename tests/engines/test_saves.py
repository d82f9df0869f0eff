"""How a learner's state gets to the host. No GPU is needed to see which calls would block one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sgpo_core.modeling import tensor_files
from sgpo_core.training.checkpoint import Saver
from support.learners import make_learner, state
from support.plain import awkward_groups
from support.ranks import stored


@pytest.fixture
def learner(tiny):
    learner = make_learner(tiny("glm4-moe"))
    learner.update(awkward_groups(), 1)
    return learner


def save(saver, folder, in_background):
    folder.mkdir()
    saver.save(folder, folder, in_background=in_background).result()
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_copy_gives_the_same_files_as_the_tensors_themselves(learner, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 200_000)
    files = save(Saver(learner), tmp_path / "copied", True)
    assert len(files) > 6 and files == save(Saver(learner), tmp_path / "direct", False)


class HostCalls(TorchDispatchMode):
    """Stands in for pinning, and notes it and the copies in their order."""

    def __init__(self):
        super().__init__()
        self.calls, self.pinned_bytes = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            self.calls.append("pin")
            self.pinned_bytes += args[0][0]
        if operation is torch.ops.aten.copy_.default:
            self.calls.append("queue a copy" if args[2:] == (True,) else "wait for a copy")
        return operation(*args, **kwargs)


def test_a_gpu_pins_its_share_first_then_queues_every_copy_and_waits_once(learner, tmp_path, monkeypatch):
    expected = state(learner)
    monkeypatch.setattr(learner, "device", torch.device("cuda"))
    saver = Saver(learner)
    # The second time, the caller takes the pinned memory for a lack of room.
    for in_background in (True, False):
        with HostCalls() as host:
            monkeypatch.setattr(torch.cuda, "synchronize", lambda device: host.calls.append("wait"))
            save(saver, folder := tmp_path / str(in_background), in_background)
        assert host.calls == ["pin"] * 2 + ["queue a copy"] * len(expected) + ["wait"]
        assert host.pinned_bytes == sum(tensor.nbytes for tensor in expected.values())
        torch.testing.assert_close(stored(folder), expected, atol=0, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda(tiny, tmp_path):
    learner = make_learner(tiny(), device="cuda")
    learner.update(awkward_groups(), 1)
    assert save(Saver(learner), tmp_path / "copied", True) == save(Saver(learner), tmp_path / "direct", False)
