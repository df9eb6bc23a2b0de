"""Applies a transform in each dialect, and checks what every transform promises."""

import copy
from collections import Counter

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from torch.fx import Interpreter

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten_op, display_name
from ptekit.exir_ext.graph.provenance import assign_debug_handles, debug_handles
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import export

DIALECTS = ("training", "edge")
in_each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
dialects = st.sampled_from(("training", "training", "edge"))
seeded_property = settings(
    max_examples=12, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def transformed(transform, model, *inputs, dialect="training", dynamic=None, tolerance=1e-5, also=()):
    """Returns the transformed program, having matched it with eager twice on `inputs`, then on `also`."""
    eager = copy.deepcopy(model)
    program = export(model, *inputs, dynamic=dynamic)
    if dialect == "edge":
        program = to_edge(
            program, compile_config=EdgeCompileConfig(_check_ir_validity=False)
        ).exported_program()
    assign_debug_handles(program.graph)
    had_sources = all(node.meta.get("stack_trace") for node in calls(program))

    assert transform(program) is program
    program.validate()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    if had_sources:
        assert all(node.meta.get("stack_trace") for node in calls(program))
    if dialect == "edge":
        assert all(debug_handles(node) for node in calls(program))
    _check_metadata(program, inputs)

    module = program.module()
    with torch.no_grad():
        for arguments in (inputs, inputs, *also):
            assert_close(module(*copy.deepcopy(arguments)), eager(*copy.deepcopy(arguments)), tolerance)
    return program


def calls(program):
    return [node for node in program.graph.nodes if node.op == "call_function"]


def count(program):
    """Counts how often each operator is called, by its name without the overload."""
    names = (display_name(aten_op(node)).split(".") for node in calls(program))
    return Counter(name[1] if len(name) > 1 else name[0] for name in names)


def _check_metadata(program, inputs):
    """Checks that each node's `val` has the dtype and shape of what it really computes."""

    class Checker(Interpreter):
        def run_node(self, node):
            value, recorded = super().run_node(node), node.meta.get("val")
            if isinstance(value, torch.Tensor):
                assert (value.dtype, value.dim()) == (recorded.dtype, recorded.dim()), node
                sizes = zip(value.shape, recorded.shape, strict=True)
                assert all(real == noted for real, noted in sizes if isinstance(noted, int)), node
            return value

    stored, given = {**program.state_dict, **program.constants}, iter(inputs)
    arguments = [
        stored[spec.target] if spec.target else next(given) for spec in programs.input_specs(program).values()
    ]
    with torch.no_grad():
        Checker(program.graph_module).run(*(argument.clone() for argument in arguments))
