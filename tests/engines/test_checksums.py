import pytest
import torch
from torch.overrides import TorchFunctionMode

from sgpo_core.errors import SgpoError
from sgpo_core.rollout import checksums
from sgpo_core.rollout.checksums import by_layer, checksum, digests_of, read, recorded, verify
from support.copies import ReadBacks


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def weight(request, monkeypatch):
    """Large enough that its sum wraps around in either precision, and that it takes several slices."""
    monkeypatch.setattr(checksums, "_SLICE_ELEMENTS", 100 * 512)
    return torch.rand(1024, 512, generator=torch.Generator().manual_seed(0)).to(request.param)


def reading(tensor, dtype=None):
    [(_, own)] = read([("", checksum(tensor, dtype))])
    return own


def layers(*tensors):
    return by_layer(read((f"layers.3.part{place}", checksum(tensor)) for place, tensor in enumerate(tensors)))


def test_a_layers_total_survives_splitting_transposing_and_padding(weight):
    assert layers(weight[:100].T, torch.nn.functional.pad(weight[100:], (0, 3), value=-0.0)) == layers(weight)


def test_the_smallest_change_of_one_weight_is_noticed(weight):
    total, digest = layers(weight), reading(weight).digest
    weight[7, 7] = torch.nextafter(weight[7, 7], weight.new_tensor(2.0))
    assert reading(weight).digest != digest
    with pytest.raises(SgpoError, match="layer 3"):
        verify(total, layers(weight))


@pytest.mark.parametrize("other", [4, 500])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[0], lambda w: w.view(512, 2, 512)])
def test_swapped_rows_columns_values_and_experts_are_noticed(weight, view, other):
    before = reading(view(weight))
    view(weight)[[3, other]] = view(weight)[[other, 3]]
    after = reading(view(weight))
    assert after.digest != before.digest and (after.total - before.total) % 2**32 == 0


def test_swapped_tensors_are_noticed(weight):
    gate, up = map(reading, weight.chunk(2))
    with pytest.raises(SgpoError, match="gate, up"):
        verify({"gate": gate, "up": up}, {"gate": up, "up": gate})


def test_a_tensor_kept_in_float32_is_compared_in_the_samplers_type(weight):
    assert reading(weight.bfloat16().float(), torch.bfloat16) == reading(weight.bfloat16())


def test_any_number_of_tensors_is_read_back_at_once(weight):
    tensors, sums = {"whole": weight, "row": weight[0], "none": weight[:0], "part": weight[:150]}, {}
    with ReadBacks() as read_backs:
        assert list(dict(recorded(tensors.items(), sums))) == list(tensors)
        digests = digests_of(sums)
    assert read_backs.count == 1
    assert digests == {name: reading(tensor).digest for name, tensor in tensors.items()} and digests_of({}) == {}


def test_no_copy_is_larger_than_a_slice(weight):
    sizes = []

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.untyped_storage() is not weight.untyped_storage():
                sizes.append(result.numel())
            return result

    with Copies():
        checksum(weight, torch.bfloat16)
    assert max(sizes) == 100 * 512
