import copy

import pytest
import torch
import torch.nn.functional as F

from ptekit.exir_ext.offload.lazy_tensor import LazyTensor, linear
from ptekit.exir_ext.offload.mapped_files import MappedFile, Spill, release_spilled_pages
from ptekit.tests.support.models import randn

VALUES = randn(2100, 512).bfloat16()
INDICES = torch.tensor([[3, 2099, 3]])


@pytest.fixture
def lazy(tmp_path):
    data = VALUES.view(torch.uint8).numpy().tobytes()
    (path := tmp_path / "weight").write_bytes(data)
    with path.open("rb") as file:
        stored = MappedFile(file).elements(0, VALUES.numel(), VALUES.dtype)
    yield LazyTensor.of(stored.view(VALUES.shape), Spill())
    assert path.read_bytes() == data


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "stays_lazy"),
    [
        (lambda w: w[5:, 1::2].T[None], True),
        (lambda w: w.chunk(3)[2].float(), True),
        (lambda w: w.T.reshape(-1, 8), True),
        (lambda w: torch.stack([w, w])[1], True),
        (lambda w: torch.cat([w[7:], w], 0), True),
        (lambda w: torch.cat([w, torch.full((1, 512), 0.1)]), False),
        (lambda w: F.embedding(INDICES, w), False),
        (lambda w: w[INDICES], False),
        (lambda w: w.aminmax().max, False),
        (lambda w: w.sum(0) + w * 0.1, False),
        (lambda w: w.half(), False),
        (lambda w: w.view(torch.int32), False),
    ],
)
def test_an_operator_sees_float32_values(lazy, function, stays_lazy, mode):
    with mode():
        result = function(lazy)
        assert isinstance(result, LazyTensor) == stays_lazy
        torch.testing.assert_close(result + 0, function(VALUES.float()), rtol=0, atol=0)


def test_a_write_reaches_the_views_and_no_copy(lazy):
    weight = torch.nn.Parameter(lazy)
    view, before = weight.detach()[1], copy.deepcopy(weight)
    weight.data[:2] *= 0.1
    weight.data += 1
    assert view.equal(VALUES[1].float() * 0.1 + 1)
    assert before.equal(VALUES.float())
    weight.data = torch.full(VALUES.shape, 0.3)
    assert weight.equal(torch.full(VALUES.shape, 0.3))


@pytest.mark.parametrize("tokens", [1, 5])
@torch.no_grad()
def test_a_linear_layer_has_the_same_bits_from_a_file_and_on_any_threads(lazy, tokens):
    x, bias = randn(1, tokens, 512), randn(2100)
    expected = linear(x, VALUES.float(), bias)
    torch.testing.assert_close(expected, F.linear(x, VALUES.float(), bias), rtol=0, atol=2e-4)
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert F.linear(x, lazy, bias).equal(expected)
    finally:
        torch.set_num_threads(before)


def test_spilled_tensors_keep_their_values_when_their_pages_are_released():
    spill = Spill()
    originals = [randn(300, 101), VALUES, torch.arange(70_001).to(torch.uint8)]
    moved = list(map(spill.moved, originals))
    moved[0] += 1
    del spill
    release_spilled_pages()
    assert all(map(torch.equal, moved, [originals[0] + 1, *originals[1:]]))


def test_with_no_room_on_disk_a_tensor_stays_in_memory(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.pwrite", full)
    assert Spill().moved(VALUES) is VALUES
