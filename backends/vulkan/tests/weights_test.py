import weakref

import pytest
import torch

from ptekit.backends.vulkan.ir import Tensor, Weight
from ptekit.backends.vulkan.ir.encodings import Dense, Grouped, Half
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.matrix import linear
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.reference import Interpreter
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import randn

VALUES = randn(6, 10)


def test_a_derived_weight_is_computed_when_read_and_not_kept():
    devices = []

    def double(values):
        devices.append(values.device.type)
        return (values * 2).T

    derived = Weight.derive(double, Weight.of(VALUES))
    assert (derived.shape, derived.dtype, devices) == ((10, 6), torch.float32, ["meta"])
    assert derived.dequantize().equal(VALUES.T * 2)
    computed = weakref.ref(derived.dequantize())
    assert computed() is None


def test_what_comes_from_a_bare_shape_is_a_bare_shape():
    derived = Weight.derive(torch.add, Weight((6, 1), torch.float32), Weight.of(VALUES))
    assert (derived.shape, derived.is_known) == ((6, 10), False)


def test_a_long_chain_of_derivations_is_read_in_a_few_steps():
    weight = Weight.of(torch.zeros(3))
    for _ in range(2000):
        weight = Weight.derive(torch.Tensor.clone, weight)
    assert weight.dequantize().tolist() == [0, 0, 0]


@pytest.mark.parametrize(("encoding", "levels"), [(Grouped(8), 127), (Grouped(4, 4), 7), (Grouped(4, 32), 7)])
def test_integers_are_within_half_a_step_of_their_groups_values(encoding, levels):
    values = VALUES * torch.arange(6)[:, None]
    weight = Weight.of(values).encoded(encoding)
    integers, _ = weight.load()
    assert (weight.shape, weight.dtype, integers.abs().max()) == ((6, 10), torch.float32, levels)
    for error, group in zip(
        *(x.split(encoding.group_size or 10, 1) for x in (weight.dequantize() - values, values)), strict=True
    ):
        assert (error.abs() <= group.abs().amax(1, keepdim=True) / levels * 0.5001).all()


@pytest.mark.parametrize("encoding", [Dense(), Half(), Grouped(4, 4)])
def test_a_kernel_that_lacks_an_encoding_gets_the_numbers_that_it_stands_for(encoding):
    builder, weight = Builder(VulkanOptions()), Weight.of(VALUES).encoded(encoding)
    builder.add_input(x := Tensor((3, 10)))
    builder.graph.outputs = [linear(builder, x, weight)]
    assert builder.graph.calls[0].args["weight"].encoding == Dense()
    assert_close(Interpreter(builder.graph)([randn(3, 10)]), randn(3, 10) @ weight.dequantize().T)
    assert weight.dequantize().equal(VALUES) == (encoding == Dense())
