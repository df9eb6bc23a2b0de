"""The demo backend's payload, and the calls that it declines."""

import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec

import ptekit
from ptekit.backends.demo import BackendWithCompilerDemo, DemoPartitioner
from ptekit.tests.support.executorch_reader import parse_pte
from ptekit.tests.support.models import Function, export, randn

X, Y = randn(2, 2), randn(2, 2, seed=1)


def test_the_blob_and_the_specs():
    lowered = ptekit.lower(Function(lambda x, y: x.mm(y).sin() + x), (X, Y), DemoPartitioner("CUDA"))
    program = parse_pte(lowered.buffer).program
    assert program.backend_delegate_data[0].data.decode().split("#") == [
        "3version:0",
        "op:demo::aten.mm.default, numel:4, dtype:torch.float32<debug_handle>1 in:0 1 out:3",
        "op:demo::aten.sin.default, numel:4, dtype:torch.float32<debug_handle>2 in:3 out:4",
        "op:demo::aten.add.Tensor, numel:4, dtype:torch.float32<debug_handle>3 in:4 0 out:2",
        "",
    ]
    (delegate,) = program.execution_plan[0].delegates
    assert delegate.id == "BackendWithCompilerDemo"
    assert delegate.compile_specs == [
        CompileSpec("max_value", b"\4"),
        CompileSpec("target_device", b"cuda:0"),
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y: torch.add(x, y, alpha=2), "no alpha"),
        (lambda x, y: x + y[0], "cannot broadcast"),
        (lambda x, y: x + 1, "only float32 tensors"),
        (lambda x, y: x.double().sin(), "only float32 tensors"),
    ],
)
def test_refusals(function, reason):
    report = ptekit.lower(Function(function), (X, Y), "demo").report
    assert report.partitions == []
    assert reason in report.cpu_operators[-1].reason


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Function(torch.cos), "cannot lower aten.cos.default"),
        (Function(lambda m, x: x + m.weight, weight=Y), "holds no weights"),
        (Function(lambda x: (x, x.sin())), "computes each output"),
    ],
)
def test_preprocess_names_what_it_cannot_do(model, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        BackendWithCompilerDemo.preprocess(to_edge(export(model, X)).exported_program(), [])
