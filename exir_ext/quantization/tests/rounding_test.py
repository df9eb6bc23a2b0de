import pytest
import torch

from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.quantization.rounding import InputMoments, quantize, round_to_fp16
from ptekit.tests.support.models import randn


@pytest.mark.parametrize(("bits", "group", "gain"), [(4, 32, 0.87), (8, None, 1)])
def test_the_search_beats_plain_rounding(bits, group, gain):
    weight = randn(300, 256)
    groups = weight.view(300, -1, group or 256)
    steps = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    plain = ((groups / steps).round() * steps - groups).norm() / weight.norm()
    assert quantize(weight, bits, group).error < gain * plain


@pytest.mark.parametrize(
    "round_",
    [
        round_to_fp16,
        lambda weight: quantize(weight, 4, 32),
        lambda weight: quantize(weight, 8, None),
        lambda weight: quantize(weight, 4, 32, InputMoments(randn(500, 350).T @ randn(500, 350))),
    ],
)
def test_the_error_is_that_of_the_decoded_weight(round_):
    # It has several chunks, padded rows, and a row of zeros.
    weight = randn(1000, 50, 7) * torch.arange(1000).view(-1, 1, 1)
    packed, error = round_(weight)
    assert error == pytest.approx(float((packed.decode() - weight).norm() / weight.norm()), rel=1e-3)


@pytest.mark.parametrize("magnitude", [1e-30, 1e-6, 1, 1e30])
@pytest.mark.parametrize(("bits", "group", "limit"), [(4, 8, 0.12), (4, 12, 0.12), (8, None, 0.01)])
def test_rows_of_any_size_and_scale_keep_their_values(bits, group, limit, magnitude):
    weight = randn(5, 7, 3) * torch.tensor([0, 1, 10, 100, 1000]).view(5, 1, 1)
    decoded = quantize(weight * magnitude, bits, group).packed.decode()
    errors = (decoded / magnitude - weight).flatten(1).norm(dim=1)
    assert (errors <= limit * weight.flatten(1).norm(dim=1)).all()


def test_two_integers_share_a_byte_with_the_first_in_its_low_half():
    integers = torch.tensor([[-8, 7, 0, 1]], dtype=torch.int8)
    found = Packed.of_integers(integers, torch.tensor([[2.0]]), None)
    assert found.values.tolist() == [[0xF0, 0x98, 0x88, 0x88]]
    assert found.decode().tolist() == [[-16, 14, 0, 2]]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, None)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_threads_change_nothing_and_their_count_is_left_as_it_was(bits, group, mode, set_threads):
    weight, results = torch.nn.Parameter(randn(1000, 576)), []
    for threads in (1, 3):
        set_threads(threads)
        with mode():
            found, error = quantize(weight, bits, group)
            results.append((found.values, found.scales, error))
        assert torch.get_num_threads() == threads
        assert not found.scales.requires_grad
    torch.testing.assert_close(*results, rtol=0, atol=0)
