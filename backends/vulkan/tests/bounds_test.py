"""Every case of operators_test.py with dynamic axes: at, below and far below their bounds."""

import pytest
import torch

from ptekit.backends.vulkan.tests.operators_test import CASES, as_module
from ptekit.backends.vulkan.tests.random_programs import is_admitted
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_lower
from ptekit.tests.support.models import randn
from ptekit.tests.support.runners import on_each_runner

# The axes that a case's rule needs to be fixed. It would stay on the CPU otherwise, and test nothing here.
FIXED_AXES = {
    **dict.fromkeys(("conv, batch, stride above the kernel", "depthwise, batch"), (2,)),
    **dict.fromkeys(("adaptive pool, even", "adaptive pool, uneven", "adaptive max pool", "nearest"), (2, 3)),
    **dict.fromkeys(("bilinear", "bilinear, by a scale", "bilinear, corners"), (2, 3)),
    "3D pools": (2, 3, 4),
    "chunks": (1,),
    "flip": (1, 3),
}


def export_dynamic(model, inputs, fixed=()):
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        free = (axis for axis, size in enumerate(x.shape) if size > 2 and axis not in fixed)
        shapes[x] = {axis: torch.export.Dim.AUTO(max=x.shape[axis]) for axis in free}
    return torch.export.export(model, tuple(inputs), dynamic_shapes=shapes)


def shrunk(program, shrink):
    """Returns inputs in which as many dynamic sizes are reduced as the program's guards allow."""
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    shapes = [node.meta["val"].shape for node in nodes]
    dynamic = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    values = {size.expr: size.hint for size in dynamic if size.expr.is_symbol}

    def inputs(values):
        sizes = [
            [n if isinstance(n, int) else int(n.node.expr.subs(values)) for n in shape] for shape in shapes
        ]
        return [randn(*shape, seed=seed) for seed, shape in enumerate(sizes)]

    for symbol, size in list(values.items()):
        if is_admitted(program, *inputs(smaller := values | {symbol: shrink(size)})):
            values = smaller
    return inputs(values)


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_operator_below_its_bounds(name, run):
    model, *shapes = CASES[name]
    model, inputs = as_module(model), [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    program = export_dynamic(model, inputs, FIXED_AXES.get(name, ()))
    smaller = [shrunk(program, shrink) for shrink in (lambda size: size - 1, lambda size: max(size // 3, 2))]
    buffer, report = by_lower(program)
    assert report.partitions
    assert_matches_eager(run, buffer, model, inputs, *smaller, inputs)
