import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ptekit.exir_ext.transforms import fuse_tanh_gelu
from ptekit.exir_ext.transforms.tests.harness import count, seeded_property, transformed
from ptekit.tests.support.models import Function, randn

ROOT = math.sqrt(2 / math.pi)


def inside(x, cubic=0.044715):
    return ROOT * (x + cubic * torch.pow(x, 3.0))


@seeded_property
@given(
    argument=st.sampled_from([inside, lambda x: x * 0.7978845608 * (1.0 + 0.044715 * x * x)]),
    outside=st.sampled_from([lambda x, t: 0.5 * x * (1.0 + t), lambda x, t: x * (t * 0.5 + 0.5)]),
    scale=st.floats(0.1, 10),
)
def test_each_spelling_fuses(argument, outside, scale):
    model = Function(lambda x: outside(y := x * scale + 1, argument(y).tanh()))
    assert count(transformed(fuse_tanh_gelu, model, randn(3, 5))) == {"mul": 1, "add": 1, "gelu": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + inside(x, cubic=0.0447).tanh()),
        lambda x: 0.5 * x.sin() * (1 + inside(x).tanh()),
        lambda x: 0.5 * x * torch.add(inside(x).tanh(), 1, alpha=2),
        lambda x: x * (1 + inside(x).tanh()),
        lambda x: (y := x.long(), 0.5 * y * (1 + inside(y).tanh()))[1],
    ],
)
def test_look_alikes_stay(function):
    assert count(transformed(fuse_tanh_gelu, Function(function), randn(4, 4)))["gelu"] == 0
