"""Whole models in the simulator."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import nn

import ptekit
from ptekit.backends.cuda import CudaPartitioner
from ptekit.backends.cuda.tests.programs import by_standard_flow, check, is_whole, libraries, payloads
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.llama import CachedLlama
from ptekit.tests.support.models import Function, export, randn, seeded

A, B = randn(3, 4), randn(3, 4, seed=1)
HEADS = [randn(1, 2, 20, 16, seed=seed) for seed in range(3)]


class PooledClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool, self.linear = nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Linear(8, 5)

    def forward(self, x):
        return self.linear(self.pool(self.conv(x).relu()).view(len(x), -1))


MODELS = {
    "add": (Function(lambda a, b: a + b), A, B),
    "conv2d": (nn.Conv2d(3, 16, 3, padding=1), randn(1, 3, 9, 9)),
    "conv1d": (nn.Conv1d(3, 16, 3, padding=1), randn(2, 3, 10)),
    "linear": (nn.Linear(70, 40), randn(8, 70)),
    "resnet block": (torchvision.models.resnet.BasicBlock(8, 8), randn(1, 8, 6, 6)),
    "classifier": (PooledClassifier(), randn(2, 3, 8, 8)),
    "activations": (Function(lambda x: x.relu() + x.sigmoid() + x.tanh()), A),
    "arithmetic": (Function(lambda a, b: (a + b) * (a - b) / (b * b + 1)), A, B),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.extended
def test_a_model_goes_through_the_standard_flow(name):
    model, *inputs = MODELS[name]
    program, report = by_standard_flow(seeded(model), *inputs)
    assert is_whole(report) and len(payloads(program)) == 1
    assert_matches_eager(cuda_simulator, program, model, inputs)


@pytest.mark.parametrize("mode", ["ON", "OFF"])
def test_the_attention_kernel_is_in_the_library_unless_it_is_turned_off(mode):
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v))
    program, report = by_standard_flow(
        model, *HEADS, specs=[CompileSpec("triton_kernel_mode", mode.encode())]
    )
    assert is_whole(report)
    assert [b"ptekit_flash_attention" in library for library in libraries(program)] == [mode == "ON"]
    assert ("math route: triton_kernel_mode is OFF" in str(report)) == (mode == "OFF")
    assert_matches_eager(cuda_simulator, program, model, HEADS)


def llama_steps():
    """Returns the calls for a prompt, then single tokens, then a longer stretch."""
    tokens = torch.randint(0, 64, (1, 30), generator=torch.Generator().manual_seed(0))
    return [
        (tokens[:, start:end].clone(), torch.arange(start, end))
        for start, end in ((0, 5), (5, 6), (6, 7), (7, 30))
    ]


@pytest.mark.extended
def test_a_llama_keeps_its_kv_cache_on_the_gpu_over_several_steps():
    model, steps = CachedLlama(), llama_steps()
    fresh = copy.deepcopy(model)
    lowered = check(model, *steps, dynamic=[{1: 32}, {0: 32}], tolerance=1e-4)
    assert is_whole(lowered.report)
    # Tokens and positions in, logits out.
    assert len(lowered.report.transfers) == 3
    assert not lowered.report.warnings and not lowered.report.notes

    partitioner = CudaPartitioner([])
    exported = export(fresh, *steps[0], dynamic=[{1: 32}, {0: 32}])
    program = to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()
    assert is_whole(partitioner.report)
    assert_matches_eager(cuda_simulator, program, fresh, *steps, tolerance=1e-4)


def counter():
    return Function(lambda m, x: m.count.add_(x) * m.scale, count=torch.ones(3, 4), scale=randn(3, 4))


def by_lower(methods):
    return ptekit.lower(methods, backend="cuda")


def by_transform_and_lower(methods):
    return to_edge_transform_and_lower(methods, partitioner=[CudaPartitioner([])]).to_executorch()


@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])
def test_methods_share_state_exactly_where_pytorch_does(flow):
    first, second = counter(), counter()
    models = {
        "a": first,
        "also_a": first,
        "b": second,
        "peek": Function(lambda m, x: m.count * x, count=first.count),
    }
    program = flow({name: export(model, A) for name, model in models.items()})
    order = ["a", "b", "also_a", "peek", "b", "a"]
    outputs = cuda_simulator.methods(program, [(name, [A]) for name in order])
    assert_close(outputs, [models[name](A).clone() for name in order])


def test_state_that_the_cpu_touches_stays_on_the_host():
    model = Function(lambda m, x: m.count.cumsum(0) + m.count.add_(x.sin()), count=torch.ones(3, 4))
    lowered = check(model, (A,), (B,), operator_blocklist="aten.cumsum")
    assert "state that the host updates" in str(lowered.report)
