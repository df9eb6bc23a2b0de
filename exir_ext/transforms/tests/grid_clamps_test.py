import pytest
import torch
import torch.nn.functional as F

from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.transforms import fold_clamps_into_grids
from ptekit.exir_ext.transforms.tests.harness import count, transformed
from ptekit.tests.support.models import Function

X = torch.linspace(-20, 20, 4001)


def rounded(x, scale=0.07):
    return round_to_grid(x, scale, 5, -128, 127)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x: rounded(F.relu6(x)), 1),
        (lambda x: rounded(F.hardtanh(rounded(x.relu()))), 1),
        (lambda x: rounded(y := x.relu()) + rounded(y), 2),
        # The clamp has another user, leaves out zero, or follows a rounding to other steps.
        (lambda x: rounded(y := x.relu()) + y, 3),
        (lambda x: rounded(x.clamp(1, 2)), 2),
        (lambda x: rounded(rounded(x, 0.1).relu()), 2),
    ],
)
def test_a_rounding_takes_over_the_clamps_that_it_can(function, calls):
    program = transformed(fold_clamps_into_grids, Function(function), X, tolerance=0)
    assert count(program).total() == calls
