"""Every case of operators_test.py with dynamic axes: at, below and far below their bounds."""

import pytest
import torch

from ptekit.backends.vulkan.tests.operators_test import CASES, as_module
from ptekit.backends.vulkan.tests.random_programs import is_admitted
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.doors import by_lower
from ptekit.tests.support.models import randn
from ptekit.tests.support.runners import on_each_runner

# Their rules need an image of fixed size, and ExecuTorch has no CPU kernel to fall back on.
FIXED_IMAGE = ("adaptive max pool", "3D pools")
ON_THE_CPU_IF_DYNAMIC = ()


def export_dynamic(model, inputs, rank):
    """The first `rank` axes may be dynamic."""
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = {
            axis: torch.export.Dim.AUTO(max=size) for axis, size in enumerate(x.shape[:rank]) if size > 2
        }
    return torch.export.export(model, tuple(inputs), dynamic_shapes=shapes)


def shrunk(program, shrink):
    """Inputs on which as many symbols are smaller as the program's guards allow."""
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
    program = export_dynamic(model, inputs, 2 if name in FIXED_IMAGE else None)
    smaller = [shrunk(program, shrink) for shrink in (lambda size: size - 1, lambda size: max(size // 3, 2))]
    buffer, report = by_lower(program)
    assert bool(report.partitions) == (name not in ON_THE_CPU_IF_DYNAMIC)
    assert_matches_eager(run, buffer, model, inputs, *smaller, inputs)
