import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ptekit.exir_ext.transforms import fuse_rms_norm
from ptekit.exir_ext.transforms.tests.harness import count, seeded_property, transformed
from ptekit.tests.support.models import Function, randn


@seeded_property
@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    square=st.sampled_from([lambda x: x.pow(2), lambda x: x * x]),
    eps=st.floats(1e-8, 1),
    weight_rank=st.integers(0, 2),
)
def test_the_written_out_form_fuses(shape, square, eps, weight_rank):
    model = Function(
        lambda m, x: m.weight * (x * (square(x).mean(-1, keepdim=True) + eps).rsqrt()),
        weight=randn(*shape[len(shape) - weight_rank :]),
    )
    assert count(transformed(fuse_rms_norm, model, randn(*shape)))["rms_norm"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x.pow(2).mean(0, keepdim=True) + 0.1).rsqrt(),
        lambda x: x * (x.pow(2).mean(-1) + 0.1).rsqrt(),
        lambda x: x * (x.pow(4).mean(-1, keepdim=True) + 0.1).rsqrt(),
        lambda x: x * torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=2).rsqrt(),
        lambda x: x.sin() * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    ],
)
def test_look_alikes_stay(function):
    assert count(transformed(fuse_rms_norm, Function(function), randn(4, 4)))["rms_norm"] == 0
