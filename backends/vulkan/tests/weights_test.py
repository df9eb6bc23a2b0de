"""Weights are computed lazily."""

import weakref

import torch

from ptekit.backends.vulkan.ir import Weight
from ptekit.tests.support.models import randn

VALUES = randn(6, 10)


def test_a_derived_weight_is_computed_when_read_and_not_kept():
    devices = []

    def double(values):
        devices.append(values.device.type)
        return (values * 2).T

    derived = Weight.derive(double, Weight.of(VALUES))
    assert (derived.shape, derived.dtype, devices) == ((10, 6), torch.float32, ["meta"])
    assert derived.read().equal(VALUES.T * 2)
    computed = weakref.ref(derived.read())
    assert computed() is None


def test_what_comes_from_a_bare_shape_is_a_bare_shape():
    derived = Weight.derive(torch.add, Weight((6, 1), torch.float32), Weight.of(VALUES))
    assert (derived.shape, derived.is_known) == ((6, 10), False)


def test_a_long_chain_of_derivations_is_read_in_a_few_steps():
    weight = Weight.of(torch.zeros(3))
    for _ in range(2000):
        weight = Weight.derive(torch.Tensor.clone, weight)
    assert weight.read().tolist() == [0, 0, 0]
