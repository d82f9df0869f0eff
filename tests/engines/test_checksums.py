import pytest
import torch

from sgpo_core.errors import SgpoError
from sgpo_core.rollout.checksums import Checksums


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def weight(request):
    """Large enough that its sum wraps around in either precision."""
    return torch.rand(1024, 512, generator=torch.Generator().manual_seed(0)).to(request.param)


def test_checksums_survive_splitting_transposing_and_padding(weight):
    parts = [weight[:100].T, torch.nn.functional.pad(weight[100:], (0, 3), value=-0.0)]
    rearranged = Checksums((f"layers.3.part{place}", part) for place, part in enumerate(parts))
    assert rearranged.sums == Checksums([("layers.3.fused", weight)]).sums


def test_checksums_notice_the_smallest_change_of_one_weight(weight):
    sent = Checksums([("layers.3.fused", weight)])
    weight[7, 7] = torch.nextafter(weight[7, 7], weight.new_tensor(2.0))
    with pytest.raises(SgpoError, match="layer 3"):
        sent.verify(Checksums([("layers.3.fused", weight)]))
