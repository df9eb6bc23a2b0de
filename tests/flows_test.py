"""Every flow gives eager's answers, on programs that strain the partitioner."""

import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.dialects._ops import ops
from torch import nn

import ptekit
from ptekit.backends.vulkan import BACKEND, VulkanBackend
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.executorch_reader import named_blobs
from ptekit.tests.support.flows import by_lower, through_each_flow
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import on_each_runner, simulate

X = randn(1, 4, 6, 6)


def network():
    layers = {"conv": nn.Conv2d(4, 6, 3), "norm": nn.BatchNorm2d(6), "act": nn.Hardswish(inplace=True)}
    layers |= {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flat": nn.Flatten(),
        "drop": nn.Dropout(),
        "head": nn.Linear(6, 3),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return seeded(model)


def branching(m, x):
    return torch.cond(x.sum() > 0, lambda y: F.silu(m.linear(y)), lambda y: y.cos(), (m.linear(x),)) * 2


# name: (a function that makes the model, its input, how many partitions it takes)
PROGRAMS = {
    "network": (network, X, 1),
    "diamond round the CPU": (lambda: Function(lambda x: (y := x.sin()).atan() + y.cos()), X, 2),
    "parallel branches": (lambda: Function(lambda x: (x.sin().atan().cos(), x.exp().atan().tanh())), X, 2),
    "weight on both sides": (
        lambda: Function(lambda m, x: torch.atan2((x * m.w).double(), m.w).float() + m.w, w=randn(6)),
        X,
        2,
    ),
    "state with an initial value": (
        lambda: Function(lambda m, x: x + m.steps.add_(1), steps=torch.full((6,), 5.0)),
        X,
        1,
    ),
    "state returned": (lambda: Function(lambda m, x: m.total.add_(x) * 1, total=X * 2), X, 1),
    "state read before it changes": (
        lambda: Function(lambda m, x: (m.last.clone(), m.last.copy_(x.sin() + m.last))[0], last=X * 2),
        X,
        1,
    ),
    "odd outputs": (lambda: Function(lambda m, x: (x, y := x * 2, y, y.clone(), m.w * 2), w=randn(6)), X, 1),
    "nothing to delegate": (lambda: Function(torch.atan), X, 0),
    "control flow": (lambda: seeded(Function(branching, linear=nn.Linear(6, 6))), X, 2),
}


@on_each_runner
@through_each_flow
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, flow, run):
    make, x, partitions = PROGRAMS[name]
    model = make()
    eager = copy.deepcopy(model)
    buffer, report = flow(export(model, x))
    if name == "control flow" and flow is by_lower:
        # Only this flow delegates the two branches.
        partitions += 2
    assert len(report.partitions) == partitions
    assert_matches_eager(run, buffer, eager, [x], [-x], [x])


@on_each_runner
@through_each_flow
def test_channels_last(flow, run):
    x = X.contiguous(memory_format=torch.channels_last)
    model = seeded(nn.Sequential(nn.Conv2d(4, 5, 3), nn.ReLU()))
    assert_matches_eager(run, flow(export(model, x))[0], model, [x])


@on_each_runner
@through_each_flow
def test_sizes_cross_partitions(flow, run):
    model = Function(
        lambda x: (x.sin().flatten().cumsum(0).view(x.shape[1], x.shape[0] * 2) + 1).atan() * x.shape[0]
    )
    x = randn(5, 7, 2)
    buffer, report = flow(export(model, x, dynamic=[{0: 5, 1: 7}]))
    assert len(report.partitions) >= 2
    assert_matches_eager(run, buffer, model, [x], [randn(2, 3, 2)])


@through_each_flow
def test_the_callers_program_is_untouched(flow):
    model = network()
    program, weights = export(model, X), copy.deepcopy(model.state_dict())
    before = str(program), list(program.state_dict), [sorted(node.meta) for node in program.graph.nodes]
    flow(program)
    assert (
        str(program),
        list(program.state_dict),
        [sorted(node.meta) for node in program.graph.nodes],
    ) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_preprocess_on_an_edge_program():
    model = network()
    edge = to_edge(export(model, X)).exported_program()
    before = str(edge)
    result = VulkanBackend.preprocess(edge, [CompileSpec("exact_gelu", b"\1")])
    assert str(edge) == before
    assert_close(
        BACKEND.run_payload(result.processed_bytes, named_blobs(result.data_store_output), [X]), model(X)
    )
    handles = {node.meta.get("debug_handle") for node in edge.graph.nodes}
    assert {handle for mapped in result.debug_handle_map.values() for handle in mapped} <= handles
    assert all(result.debug_handle_map.values())


@pytest.mark.parametrize(
    ("model", "specs", "message"),
    [
        (Function(torch.atan), [], "cannot lower aten.atan.default .*no lowering"),
        (nn.ReLU(), [CompileSpec("exact_glue", b"\1")], "unknown option 'exact_glue'"),
    ],
)
def test_preprocess_names_what_it_cannot_do(model, specs, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        VulkanBackend.preprocess(to_edge(export(model, X)).exported_program(), specs)


@through_each_flow
@pytest.mark.parametrize(
    ("options", "on_cpu", "reason"),
    [
        (
            {"operator_blocklist": [ops.edge.aten.convolution.default]},
            "convolution",
            "operator_blocklist has",
        ),
        ({"operator_blocklist": ["aten.linear"]}, "addmm", "operator_blocklist has aten.linear"),
        ({"nn_module_blocklist": ["norm"]}, "batch_norm", "nn_module_blocklist has norm"),
        ({"nn_module_blocklist": [nn.Conv2d]}, "convolution", "nn_module_blocklist has"),
        (
            {"nn_module_allowlist": "conv,BatchNorm2d,act,pool,flat,drop"},
            "addmm",
            "not in nn_module_allowlist",
        ),
        (
            {"operator_allowlist": ["aten.convolution", "aten.linear"]},
            "batch_norm",
            "not in operator_allowlist",
        ),
    ],
)
def test_allowlists_and_blocklists(flow, options, on_cpu, reason):
    model = network()
    buffer, report = flow(export(model, X), **options)
    assert report.partitions
    assert all(reason in refused.reason for refused in report.cpu_operators)
    heavy = [kind for kind in ("convolution", "batch_norm", "addmm") if kind in " ".join(cpu_kernels(buffer))]
    assert heavy == [on_cpu]
    assert_matches_eager(simulate, buffer, model, [X])


def test_a_listed_module_that_does_not_exist_is_pointed_out():
    _, report = by_lower(export(network(), X), nn_module_blocklist=["head", "haed"])
    assert report.warnings == ["the model has no module 'haed'"]


@through_each_flow
def test_a_refusal_names_the_module_and_the_line(flow):
    class Scan(nn.Module):
        def forward(self, x):
            return x.atan()

    (refused,) = flow(export(nn.Sequential(nn.ReLU(), Scan()), X))[1].cpu_operators
    assert (refused.operator, refused.module) == ("aten.atan.default", "1")
    assert "flows_test.py" in refused.source
    assert refused.source.endswith("return x.atan()")
