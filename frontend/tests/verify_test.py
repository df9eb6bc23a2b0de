"""`ptekit verify`."""

import dataclasses
import json
import os
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn

import ptekit
from ptekit.backends import cuda, demo, vulkan
from ptekit.backends.cuda.operators.implementations import Implementations
from ptekit.backends.vulkan.ops import RULES
from ptekit.exir_ext.channels import announce, warn_early
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.frontend.cli import commands
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import needs_vulkan_runtime

X = randn(3, 8)


class Block(nn.Module):
    def __init__(self, is_odd_one):
        super().__init__()
        self.linear, self.norm, self.is_odd_one = nn.Linear(8, 8), nn.LayerNorm(8), is_odd_one

    def forward(self, x):
        y = self.linear(x).relu()
        if self.is_odd_one:
            y = y.sin()  # the planted fault's line
        return self.norm(x + y * 0.5)


def deep():
    """61 operators, of which the 38th is the only `sin`."""
    return seeded(nn.Sequential(*(Block(is_odd_one=number == 7) for number in range(12))))


def assert_blames_the_sine(result):
    assert not result.passed
    assert (result.divergence.operator, result.divergence.module) == ("aten.sin.default", "7")
    assert result.divergence.source.endswith("y = y.sin()  # the planted fault's line")


@pytest.fixture(params=["interpreter", pytest.param("real Vulkan runtime", marks=needs_vulkan_runtime)])
def runner(request, monkeypatch):
    if request.param == "interpreter":
        monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mo dèl.pte"


def test_a_dynamic_program_is_tried_at_and_below_its_bounds(path, runner):
    model = deep()
    ptekit.lower(model, (X,), dynamic_shapes=({0: torch.export.Dim("n", min=1, max=20)},)).save(path)
    result = ptekit.verify(path, model, (X,))
    assert result.passed and runner in result.runner and result.rtol == 1e-4
    assert [trial.inputs for trial in result.trials] == [
        f"float32[{rows}, 8]" for rows in (3, 3, 3, 20, 9, 1)
    ]


def test_a_faulty_lowering_is_found_in_the_file(path, runner, monkeypatch):
    assert sum(node.op == "call_function" for node in export(deep(), X).graph.nodes) >= 50
    with monkeypatch.context() as patch:
        patch.setitem(RULES, aten.sin.default, lambda graph, x: graph.call("aten.tanh.default", x))
        ptekit.lower(deep(), (X,)).save(path)
    assert_blames_the_sine(ptekit.verify(path, deep(), (X,)))


@pytest.mark.extended
def test_a_faulty_cuda_lowering_is_found_by_lowering_prefixes(path, monkeypatch):
    original = Implementations._function
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", str(path.parent / "cache"))
    monkeypatch.setattr(
        Implementations,
        "_function",
        lambda self, node: aten.tanh.default if node.target is aten.sin.default else original(self, node),
    )
    model = deep()[6:9]
    ptekit.lower(model, (X,), backend="cuda").save(path)
    result = ptekit.verify(path, model, (X,))
    assert_blames_the_sine(result)
    assert cuda.BACKEND.find_runtime().description == result.runner


def test_a_cuda_program_needs_its_weights(path):
    model = seeded(nn.Linear(8, 4))
    _, data = ptekit.lower(model, (X,), backend="cuda", io="device").save(path)
    (path.parent / "elsewhere").mkdir()
    moved = shutil.move(data, path.parent / "elsewhere")
    with pytest.raises(ptekit.PtekitError, match=r"needs its weights, and there is no .*mo dèl\.ptd"):
        ptekit.verify(path, model, (X,))
    assert "missing, or from another export" in ptekit.inspect(path).problems[0]
    result = ptekit.verify(path, model, (X,), data=moved)
    assert result.passed, result.error

    other = ptekit.lower(seeded(nn.Linear(8, 4), seed=1), (X,), backend="cuda", io="device")
    other.save(path)
    with pytest.raises(ptekit.PtekitError, match=r"would replace .*\.ptd, which .*\.pte needs"):
        other.save(path.with_suffix(""))
    with pytest.raises(ptekit.PtekitError, match="is it from another export"):
        ptekit.verify(path, model, (X,), data=moved)


@needs_vulkan_runtime
def test_a_driver_that_rounds_float16_toward_zero_passes(path):
    model = Function(lambda x: reduce(lambda y, _: y * 1.01, range(30), x))
    ptekit.lower(model, (X,), options={"force_fp16": True, "storage_type_override": "texture"}).save(path)
    result = ptekit.verify(path, model, (X,))
    assert result.passed and result.trials[0].error > 5e-3


def test_state_is_tried_over_several_calls_and_left_as_it_was(path, runner):
    model = Function(lambda m, x: m.total.add_(x).sin(), total=torch.ones(3, 8))
    ptekit.lower(model, (X,)).save(path)
    result = ptekit.verify(path, model, (X,))
    assert result.passed and len(result.trials) > 3 and result.unchecked[0].startswith("state, beyond")
    assert model.total.equal(torch.ones(3, 8))

    forgetful = Function(lambda m, x: (m.total + x).sin(), total=torch.ones(3, 8))
    ptekit.lower(forgetful, (X,)).save(path)
    result = ptekit.verify(path, model, (X,))
    assert [bool(trial.mismatch) for trial in result.trials[:2]] == [False, True]
    assert result.divergence.operator == "aten.add.Tensor"


@pytest.mark.parametrize(
    ("options", "basis"),
    [
        ({"exact_gelu": True}, "for float32"),
        ({}, "for the tanh form of GELU"),
        ({"force_fp16": True, "exact_gelu": True}, "for float16"),
    ],
)
def test_the_tolerance_follows_the_approximations(path, runner, options, basis):
    model = seeded(nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    ptekit.lower(model, (X,), options=options).save(path)
    result = ptekit.verify(path, model, (X,))
    assert result.passed and result.basis == basis
    # The interpreter computes GELU as release 1.6.0 does, and the pinned runtime in the tanh form.
    is_exact = basis == "for float32" or ("GELU" in basis and "real Vulkan runtime" not in str(result))
    assert ptekit.verify(path, model, (X,), rtol=1e-5).passed == is_exact


def test_a_program_from_elsewhere_runs_in_the_wheels_runtime(path):
    model = Function(lambda x, scale: (x.mul_(scale).argmax(1), None, x.shape[0]))
    program = torch.export.export(
        model, (X.clone(), 2), dynamic_shapes=(({0: torch.export.Dim("n", max=9)}, None),)
    )
    to_edge(program).to_executorch().save(str(path))
    result = ptekit.verify(path, program)
    assert result.passed and result.runner == "ExecuTorch's runtime" and len(result.trials) == 6


def test_without_ranges_only_the_bounds_are_known(path, runner):
    program = export(nn.ReLU(), X, dynamic=[{0: 6}])
    to_edge_transform_and_lower(program, partitioner=[vulkan.VulkanPartitioner()]).to_executorch().save(
        str(path)
    )
    result = ptekit.verify(path, nn.ReLU(), (X,))
    assert [trial.inputs for trial in result.trials] == ["float32[3, 8]"] * 3 + ["float32[6, 8]"]
    assert "does not say which sizes are dynamic" in result.notes[0]


def test_a_crash_of_the_runtime_is_reported(path, monkeypatch):
    ptekit.lower(nn.ReLU(), (X,)).save(path)
    (path.parent / "crashing.py").write_text("import os\ndef prepare(path): os.abort()")
    monkeypatch.syspath_prepend(path.parent)
    runtime = ptekit.exir_ext.backend.Runtime("a runtime that aborts", prepare="crashing:prepare")
    monkeypatch.setattr(vulkan, "BACKEND", dataclasses.replace(vulkan.BACKEND, find_runtime=lambda: runtime))
    result = ptekit.verify(path, nn.ReLU(), (X,))
    assert not result.passed and "crashed with signal SIGABRT" in result.failure


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X, X), "takes 1 inputs, and the model has 2"),
        ((X[:2],), r"is float32\[3, 8\] on cpu, and the model's is float32\[2, 8\]"),
        ((X.double(),), "the model's is float64"),
    ],
)
def test_inputs_that_the_program_does_not_take(path, inputs, message):
    ptekit.lower(nn.ReLU(), (X,)).save(path)
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.verify(path, Function(lambda x, *_: x.relu()), inputs)


@pytest.mark.parametrize(
    ("actual", "expected", "is_close"),
    [
        ([1, 2.0001], [1, 2], True),
        ([1, 2.001], [1, 2], False),
        ([1, torch.nan], [1, 2], False),
        ([1, 2], [1, torch.nan], False),
        ([-torch.inf, torch.nan], [-torch.inf, torch.nan], True),
        ([torch.inf, 1], [-torch.inf, 1], False),
        ([-3e38, 5], [-3e38, 1], False),
        ([1e-9], [0], False),
    ],
)
def test_what_counts_as_close(actual, expected, is_close):
    tensors = (torch.tensor(values, dtype=torch.float32) for values in (actual, expected))
    assert (Tolerance(1e-4, 0).compare(*tensors).fault is None) == is_close


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(
        "import torch\n"
        "def sigmoid(): return torch.nn.Sigmoid(), (torch.randn(2, 3),)\n"
        "def tanh(): return torch.nn.Tanh(), (torch.randn(2, 3),)\n"
    )

    def run(*arguments):
        return CliRunner().invoke(commands, arguments, catch_exceptions=False)

    exported = run("export", "m.py:sigmoid", "-o", "m.pte", "--input", "2..9x3", "--verify", "--json")
    assert exported.exit_code == 0 and len(json.loads(exported.stdout)["verification"]["trials"]) == 5
    wrong = run("verify", "m.pte", "m.py:tanh")
    assert wrong.exit_code == 1 and "first diverges  aten.tanh.default" in wrong.stdout
    assert ("real Vulkan runtime" in wrong.stdout) == bool(os.environ.get("PTEKIT_VULKAN_RUNTIME"))
    assert run("verify", "m.pte", "m.py:tanh", "--atol", "3").exit_code == 0
    assert run("verify", "m.pte", "m.py:tanh", "--rtol", "nan").exit_code == 2
    assert "Valid: forward" in run("verify", "m.pte", "m.py:tanh", "--method", "encode").stderr


def boxes_and_scores(sign):
    return Function(lambda x: torch.cat([x[:, :4] * 640, (sign * x[:, 4:]).sigmoid()], 1))


def late(delay):
    def step(m, x):
        m.line.copy_(torch.cat([m.line[1:], x[None]]))
        return m.line[-delay] * 1

    return Function(step, line=torch.zeros(12, 3, 8))


# The file's model, the model that it is verified against, its options, and the example.
NEAR_MISSES = {
    "a factor beside GELU": (Function(lambda x: F.gelu(x) * 1.015), Function(F.gelu), {}, (X,)),
    "scores beside boxes": (boxes_and_scores(-1), boxes_and_scores(1), {"force_fp16": True}, (X,)),
    "equal examples": (Function(lambda a, b: b - 2 * b), Function(lambda a, b: a - 2 * b), {}, (X, X)),
    "positive examples": (nn.ReLU(), Function(torch.abs), {}, (X.abs(),)),
    "a long delay": (late(12), late(11), {}, (X,)),
    "another write": (
        Function(lambda x: x.mul_(2).sum() * 0),
        Function(lambda x: x.mul_(3).sum() * 0),
        {},
        (X,),
    ),
    "no write": (Function(lambda x: x + 1), Function(lambda x: x.add_(1) * 1), {}, (X,)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_fails_and_the_right_file_passes(name, path, runner):
    wrong, right, options, inputs = NEAR_MISSES[name]
    for model in (wrong, right):
        ptekit.lower(model, inputs, options=options).save(path)
        result = ptekit.verify(path, right, inputs)
        assert result.passed == (model is right), result
    assert min(trial.cosine for trial in result.trials if trial.cosine is not None) > 0.999


def test_the_range_that_was_asked_for_is_tried(path, runner):
    model, dims = Function(lambda x: x[:, -8:].mean(1)), (({1: torch.export.Dim.DYNAMIC(min=2, max=16)},),)
    ptekit.lower(torch.export.export(model, (randn(2, 16),), dynamic_shapes=dims)).save(path)
    assert not ptekit.verify(path, model, (randn(2, 16),), dims).passed


def test_every_method_is_checked_or_named(path, runner):
    methods = {"forward": export(nn.Tanh(), X), "decode": export(nn.ReLU(), X)}
    ptekit.lower(methods).save(path)
    assert {trial.method for trial in ptekit.verify(path, methods).trials} == methods.keys()
    assert not ptekit.verify(path, methods | {"decode": export(nn.Sigmoid(), X)}).passed
    assert "not checked     method decode, since no model" in str(ptekit.verify(path, nn.Tanh(), (X,)))
    assert not ptekit.verify(
        path, type("Both", (nn.Tanh,), {"decode": staticmethod(torch.sin)})(), (X,)
    ).passed


def test_sizes_that_are_too_much_for_a_simulator_are_skipped_and_named(path, monkeypatch):
    slow = ptekit.exir_ext.backend.Runtime("a slow simulator", seconds_for=lambda work: work.elements / 10)
    monkeypatch.setattr(demo, "BACKEND", dataclasses.replace(demo.BACKEND, find_runtime=lambda: slow))
    monkeypatch.setattr(RuntimeProcess, "run", lambda _, __, calls, ___: [[x.sin()] for _, (x,) in calls])
    model, warnings, steps = Function(torch.sin), [], []
    ptekit.lower(export(model, X, dynamic=[{0: 100}]), backend="demo").save(path)
    with warn_early.listening(warnings.append), announce.listening(steps.append):
        result = ptekit.verify(path, model, (X,))
    assert result.passed and steps and "float32[100, 8]" not in [trial.inputs for trial in result.trials]
    assert result.unchecked == ["1 call on float32[100, 8], which would take the simulator about 80 s each"]
    assert result.unchecked[0] in warnings[0]
