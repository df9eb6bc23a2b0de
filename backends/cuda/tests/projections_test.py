"""What the GEMV kernel fuses around linear layers on one row, and how a model is cut into layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.projections.finding import projections_of
from ptekit.backends.cuda.scheduling.steps import steps_of
from ptekit.backends.cuda.tests.programs import check, is_whole, kernels
from ptekit.exir_ext.safeguards.functional import functional_copy
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.models import Function, export, randn, seeded

WIDTH = 40


def inverse_rms(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def linears(*widths):
    return seeded(nn.ModuleList(nn.Linear(WIDTH, width, bias=width % 2) for width in widths))


def fused(m, x):
    wide = x.float()
    llama = m.gain * (wide * inverse_rms(wide)).to(x.dtype)
    gemma = (wide * inverse_rms(wide) * (1.0 + m.gain.float())).type_as(x)
    centered = F.layer_norm(x, [WIDTH], m.gain, m.shift)
    a, b, c, gate, up, d, e, f = m.layers
    return (
        *(layer(llama) for layer in (a, b, c)),
        F.gelu(gate(gemma), approximate="tanh") * up(gemma),
        F.gelu(d(centered)),
        x + e(x),
        f(F.rms_norm(x, [WIDTH], eps=1e-3)).relu(),
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 1e-2, marks=pytest.mark.extended)],
)
def test_norms_joined_layers_gates_and_residuals_take_one_launch_each(dtype, tolerance):
    layers = linears(9, 4, 5, 7, 7, 3, WIDTH, 6)
    model = Function(fused, layers=layers, gain=randn(WIDTH), shift=randn(WIDTH, seed=1)).to(dtype)
    lowered = check(model, ((randn(1, 1, WIDTH) * 3 + 1).to(dtype),), tolerance=tolerance)
    assert [(each.function, each.launches) for each in kernels(lowered)] == [("ptekit_row_product", 1)] * 5


def computation(model, *inputs, dynamic=None):
    return Computation.of(functional_copy(export(model, *inputs, dynamic=dynamic)))


@pytest.mark.parametrize(
    "unfusable",
    [
        lambda m, x: (y := m.layer(x), y.relu()),
        lambda m, x: torch.add(x, m.layer(x), alpha=2),
        lambda m, x: m.layer(x) + x.T,
        lambda m, x: m.layer(x) + x.double(),
        lambda m, x: m.layer(x * inverse_rms(x + 1)),
        lambda m, x: m.layer(x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-5)),
        lambda m, x: m.layer(F.layer_norm(x.view(2, -1), [WIDTH // 2]).view(1, -1)),
        lambda m, x: m.layer(F.layer_norm(x, [WIDTH]).half().float()),
    ],
)
def test_what_only_looks_like_a_fusable_step_is_left_alone(unfusable):
    model = Function(unfusable, layer=linears(WIDTH)[0])
    (projection,) = projections_of(computation(model, randn(1, WIDTH)))
    assert (projection.norm, projection.activation, projection.residual) == (None, "", None)


class Layer(nn.Module):
    """Has enough calls to be worth a cut, and state that the next layer may read."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, scale, before):
        for _ in range(12):
            x = (x + 1).sin() * scale.expand(x.shape[0], 8)
        old = self.total[None]
        total = self.total + x.sum(0)
        x = self.linear(x) + before
        kept = old + 0
        self.total.copy_(total)
        return x, total, kept


class Layers(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x):
        scale = x.cos()[0]
        total = scale * 2
        outputs = []
        for layer in self.layers:
            x, total, kept = layer(x, scale, total)
            outputs.append(kept)
        return x.T, outputs[1], scale


@pytest.mark.extended
def test_a_cut_model_passes_on_its_values_state_and_sizes():
    lowered = check(seeded(Layers(6)), (randn(3, 8),), (randn(1, 8),), (randn(5, 8),), dynamic=[{0: 5}])
    assert max(kernel.launches for kernel in kernels(lowered)) >= 3


def test_the_number_of_compiled_parts_does_not_grow_with_depth():
    def parts(depth):
        steps = steps_of(computation(Layers(depth), randn(3, 8), dynamic=[{0: 5}]))
        return len(steps), len({step.fingerprint for step in steps})

    assert parts(2) == (1, 1)
    few_steps, few_parts = parts(6)
    many_steps, many_parts = parts(8)
    assert many_steps == few_steps + 2 and many_parts == few_parts <= 3


@pytest.mark.extended
def test_a_model_with_state_that_needs_two_rows_gets_no_schedule_for_one():
    def largest_step(m, x):
        y = m.layer(x)
        m.total.add_(y.sum(0))
        return F.avg_pool1d(y.T, 2, stride=1).amax(1) + m.total

    model = Function(largest_step, layer=linears(4)[0], total=torch.zeros(4))
    rows = torch.export.Dim.DYNAMIC(min=2, max=9)
    program = torch.export.export(model, (randn(5, WIDTH),), dynamic_shapes=(({0: rows},),))
    lowered = ptekit.lower(program, backend="cuda")
    assert is_whole(lowered.report) and not any(kernel.token_launches for kernel in kernels(lowered))
    assert_matches_eager(cuda_simulator, lowered, model, (randn(5, WIDTH),), (randn(3, WIDTH),))
