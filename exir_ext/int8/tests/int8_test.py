"""Ranges, grids and fixed-point arithmetic. The micronpu backend's tests cover whole layers."""

import math
from fractions import Fraction

import pytest
import torch

from ptekit.exir_ext.graph import aten_op
from ptekit.exir_ext.int8 import Grid, activation_ranges, fixed_point, grid_of, rescaled, round_to_grid
from ptekit.tests.support.models import Function, export


def test_ranges_cover_every_sample_and_zero():
    samples = [[torch.tensor([1.0, 2])], [torch.tensor([0.5, 3])]]
    program = export(
        Function(lambda m, x: ((x * m.scale).neg(), x.argmax()), scale=torch.tensor(2.0)), *samples[0]
    )
    ranges = {aten_op(node): ends for node, ends in activation_ranges(program, samples).items()}
    assert ranges == {None: (0, 3), torch.ops.aten.mul.Tensor: (0, 6), torch.ops.aten.neg.default: (-6, 0)}


def test_a_grid_covers_its_range():
    grid = Grid.covering(-1, 3)
    assert grid.bounds == pytest.approx((-1, 3), abs=grid.scale / 2)
    assert grid.clamped(0, math.inf) == Grid(grid.scale, grid.zero, grid.zero, 127)
    assert Grid.covering(0, 0) is Grid.covering(0, math.inf) is None


@pytest.mark.parametrize(
    ("integers", "expected"),
    [
        ((3, -128, 127), Grid(0.5, 3)),
        ((3, 3, 255), Grid(0.5, -125, -125, 127)),
        ((-1000, -1000, -900), Grid(0.5, -128, -128, -28)),
        ((0, -128, 128), None),
    ],
)
def test_any_rounding_to_256_values_is_int8(integers, expected):
    graph = torch.fx.Graph()
    assert grid_of(graph.call_function(round_to_grid, (graph.placeholder("x"), 0.5, *integers))) == expected


@pytest.mark.parametrize("ratio", [0, 1e-15, 2**-32, 1e-5, 1 / 3, 0.5, 1 - 2**-40, 1, 77.7, 2**29])
def test_fixed_point_rounds_as_exact_arithmetic_does(ratio):
    integers = [-(2**31), -12345, -1, 0, 1, 7, 2**31 - 1]
    actual = rescaled(torch.tensor(integers), *fixed_point(torch.tensor([ratio], dtype=torch.float64)))
    for integer, result in zip(integers, actual.tolist(), strict=True):
        exact = integer * Fraction(ratio)
        assert abs(result - exact) <= Fraction(1, 2) + abs(exact) / 2**30
