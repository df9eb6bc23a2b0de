"""Tests what users may expect of any backend. PTEKIT_CONFORMANCE_BACKEND names the one to check."""

import copy
import hashlib
import os
from dataclasses import fields
from functools import cache

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import get_lowered_submodules
from executorch.exir.schema import DelegateCall, DeviceType, Tensor
from torch import nn

import ptekit
from ptekit.exir_ext.device import executorch_config
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.frontend.discovery import backend_names, load_backend
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.executorch_reader import parse_pte
from ptekit.tests.support.models import export, randn, seeded
from ptekit.tests.support.processes import python
from ptekit.tests.support.real_runtime import RealRuntime

NAME = os.environ.get("PTEKIT_CONFORMANCE_BACKEND")
if NAME:
    BACKENDS = [load_backend(NAME)]
else:
    # A backend that wraps one of ExecuTorch's has no partitioner of its own for the standard flow.
    BACKENDS = [backend for backend in map(load_backend, backend_names()) if not backend.wraps]
pytestmark = pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)

X = randn(1, 3, 6, 6)


class Probe(nn.Module):
    """A model of common operators, so that any backend takes some, around a blocklisted `cumsum`."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(16, 5)
        self.mixer = nn.Parameter(torch.empty(5, 5))

    def forward(self, x):
        y = self.linear(self.conv(x).relu().view(4, 16)).cumsum(0)
        return (y.mm(self.mixer).sin() + y) * y.sigmoid()


def probe():
    return export(seeded(Probe()), X)


def partitioner(backend, **options):
    return SharedPartitioner.of(
        backend, backend.options.parse({"operator_blocklist": "aten.cumsum", **options})
    )


def by_lower(backend, program, **options):
    return ptekit.lower(program, backend=partitioner(backend, **options))


def by_transform_and_lower(backend, program, **options):
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner(backend, **options)])
    return edge.to_executorch(executorch_config())


def by_to_backend(backend, program, **options):
    return to_edge(program).to_backend(partitioner(backend, **options)).to_executorch(executorch_config())


FLOWS = (by_lower, by_transform_and_lower, by_to_backend)
through_each_flow = pytest.mark.parametrize("flow", FLOWS)


def digests(backend):
    return [hashlib.sha256(flow(backend, probe()).buffer).hexdigest() for flow in FLOWS]


def test_bytes_are_the_same_in_another_process_and_directory(backend, tmp_path):
    other = python(
        os.path.abspath(__file__), cwd=tmp_path, PYTHONHASHSEED="123", PTEKIT_CONFORMANCE_BACKEND=backend.name
    )
    assert other.stdout.splitlines()[-1:] == [str(digests(backend))], other.stderr


@through_each_flow
def test_the_program_calls_the_delegate_and_gives_eagers_answers(backend, flow):
    program = flow(backend, probe())
    delegates = parse_pte(program.buffer).program.execution_plan[0].delegates
    assert {delegate.id for delegate in delegates} == {backend.delegate_id}
    if backend.run_payload:
        outputs = SimulatedMethod(program.buffer, {backend.delegate_id: backend.run_payload})(X)
    elif backend.find_runtime():
        outputs = runtime_of(backend.name)(program, [(X,)])
    else:
        pytest.skip("the backend has no run_payload and no runtime, so its numbers go unchecked")
    assert_close(outputs, seeded(Probe())(X), 1e-4)


@cache
def runtime_of(name):
    return RealRuntime(load_backend(name).find_runtime)


@through_each_flow
def test_the_callers_program_is_untouched(backend, flow):
    program = probe()
    text = str(program)
    weights = copy.deepcopy(dict(program.state_dict))
    flow(backend, program)
    assert str(program) == text
    torch.testing.assert_close(dict(program.state_dict), weights, rtol=0, atol=0)


def first_delegate(backend):
    edge = to_edge(probe()).to_backend(partitioner(backend)).exported_program()
    return get_lowered_submodules(edge.graph_module)[0][1]


def test_preprocess_leaves_its_program_and_specs_untouched(backend):
    delegate = first_delegate(backend)
    program = delegate.original_module
    specs = delegate.compile_specs
    before = str(program), copy.deepcopy(specs)
    assert backend.details.preprocess(program, specs).processed_bytes == delegate.processed_bytes
    assert (str(program), specs) == before


def test_the_debug_handle_map_names_the_partitions_own_nodes(backend):
    delegate = first_delegate(backend)
    handles = {node.meta.get("debug_handle") for node in delegate.original_module.graph.nodes} - {None}
    mapping = delegate.meta["debug_handle_map"]
    assert {type(identifier) for identifier in mapping} in ({int}, {str})
    assert all(
        isinstance(mapped, tuple) and mapped and handles.issuperset(mapped) for mapped in mapping.values()
    )


def test_every_verdict_has_a_reason_and_every_refusal_is_reported(backend):
    options = backend.options.parse({})
    edge = to_edge(export(seeded(Probe()).double(), X.double())).exported_program()
    for program in (probe().run_decompositions({}), edge):
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        assert all(backend.verdict(node, (), options).reason.strip() for node in calls)
    refused = ptekit.lower(probe(), backend=partitioner(backend)).report.cpu_operators
    assert "aten.cumsum.default" in [item.operator for item in refused]
    assert all(item.reason and item.source for item in refused)


def device_index(backend):
    """Returns 1, or 0 for a backend that refuses every device but the first."""
    try:
        return backend.options.parse({"target_device": "cuda:1"}).target_device.index
    except ptekit.PtekitError:
        return 0


@through_each_flow
def test_delegates_tensors_carry_the_target_device(backend, flow):
    has_device = "target_device" in {option.name for option in fields(backend.options)}
    index = device_index(backend) if has_device else 0
    options = {"target_device": f" CUDA : {index} "} if has_device else {}
    buffer = flow(backend, probe(), **options).buffer
    plan = parse_pte(buffer).program.execution_plan[0]

    def devices(indices):
        tensors = [plan.values[index].val for index in indices if isinstance(plan.values[index].val, Tensor)]
        infos = [tensor.extra_tensor_info for tensor in tensors]
        return {(info.device_type, info.device_index) if info else (DeviceType.CPU, 0) for info in infos}

    calls = [
        step.instr_args for step in plan.chains[0].instructions if isinstance(step.instr_args, DelegateCall)
    ]
    assert devices(index for call in calls for index in call.args) == {
        (DeviceType.CUDA, index) if has_device else (DeviceType.CPU, 0)
    }
    assert devices([*plan.inputs, *plan.outputs]) == {(DeviceType.CPU, 0)}
    specs = [
        [spec.value for spec in delegate.compile_specs if spec.key == "target_device"]
        for delegate in plan.delegates
    ]
    expected = [f"cuda:{index}".encode()] if has_device else []
    assert all(values == expected for values in specs)


def test_unknown_options_are_refused(backend):
    with pytest.raises(ptekit.PtekitError, match=r"unknown option 'no_such_option'.*Valid: "):
        ptekit.lower(probe(), backend=backend.name, options={"no_such_option": 1})
    delegate = first_delegate(backend)
    with pytest.raises(ptekit.PtekitError, match="no_such_option"):
        backend.details.preprocess(
            delegate.original_module, [*delegate.compile_specs, CompileSpec("no_such_option", b"1")]
        )


if __name__ == "__main__":
    print(digests(BACKENDS[0]))
