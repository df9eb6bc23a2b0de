"""What `force_fp16` leaves in float32: by rule, by name, by the weights, and by sample inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_lower, by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

X = randn(4, 32)


def layers(function):
    return Function(function, **{name: seeded(nn.Linear(32, 32), seed) for seed, name in enumerate("abc")})


def lower(model, calibration=None, **options):
    return ptekit.lower(model, (X,), options={"force_fp16": True, **options}, calibration=calibration)


def float32_layers(lowered):
    calls = (call for call in vulkan_graphs(lowered.buffer)[0].calls if call.name == "aten.linear.default")
    return [call.results[0].dtype == torch.float32 for call in calls]


def test_the_report_names_what_stays_float32_and_why():
    lowered = lower(layers(lambda m, x: m.c(m.b(m.a(x).sin().exp().neg()))), float32_modules="c,nowhere")
    assert float32_layers(lowered) == [False, False, True]
    assert {
        (note.operator, note.description.removeprefix("it stays float32: ")) for note in lowered.report.notes
    } == {
        ("aten.exp.default", "float16 could overflow in it, or has too few digits for it"),
        ("aten.neg.default", "it reads a result that does"),
        ("aten.linear.default", "float32_modules has c"),
    }
    assert lowered.report.warnings == ["the model has no module 'nowhere'"]


@on_each_runner
def test_calibration_keeps_what_would_overflow(run):
    model = layers(lambda m, x: m.c((m.b(m.a(x).relu() * 5e4) / 5e5).tanh()))
    assert model.a(X).max() * 5e4 > torch.finfo(torch.float16).max
    lowered = lower(model, [X])
    assert float32_layers(lowered)[1:] == [True, False]
    assert_matches_eager(run, lowered.buffer, model, (X,), tolerance=1e-2)


@on_each_runner
@pytest.mark.parametrize(
    ("budget", "expected"), [(1, [False] * 3), (1e-2, [True, False, False]), (1e-5, [True] * 3)]
)
def test_calibration_keeps_the_layers_that_lose_most_within_the_budget(budget, expected, run):
    # The sine of a large number needs full precision.
    model = layers(lambda m, x: m.c(m.b(m.a(x).sin())))
    model.a.weight.data *= 20
    lowered = lower(model, [X, randn(4, 32, seed=1)], fp16_error_budget=budget)
    assert float32_layers(lowered) == expected
    assert_matches_eager(run, lowered.buffer, model, (X,), tolerance=max(budget, 5e-5))


@on_each_runner
@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])
@pytest.mark.parametrize(("example", "later"), [(1e6, 1e6), (2e3, 2e4), (1e-8, 1e-8)])
def test_the_example_replaces_missing_calibration_inputs(example, later, flow, run):
    model = seeded(nn.Linear(32, 4, bias=False))
    buffer, _ = flow(export(model, X * example), force_fp16=True)
    assert_matches_eager(run, buffer, model, (X * later,), tolerance=1e-2)


@on_each_runner
def test_the_example_keeps_the_error_within_the_budget(run):
    model = layers(lambda m, x: m.c(m.b(m.a(x).sin())))
    model.a.weight.data *= 20
    lowered = lower(model)
    assert float32_layers(lowered) == [True, False, False]
    assert_matches_eager(run, lowered.buffer, model, (X,), tolerance=1e-2)


@on_each_runner
def test_the_weights_show_an_overflow_that_the_example_does_not(run):
    def block(m, tokens):
        x = m.table(tokens)
        return m.c(F.rms_norm(x + m.b(m.a(F.rms_norm(x, [32])).relu()), [32]))

    linears = {name: seeded(nn.Linear(32, 32, bias=False), seed) for seed, name in enumerate("abc")}
    model = Function(block, table=seeded(nn.Embedding(4, 32)), **linears)
    # Only the last token activates the first hidden feature, whose weights are huge.
    model.table.weight.data[:, 0] = torch.tensor([-1.0, -1.0, -1.0, 30.0])
    model.a.weight.data[0] = torch.eye(32)[0] * 100
    model.b.weight.data[:, 0] = randn(32) * 500
    lowered = ptekit.lower(model, (torch.tensor([0, 1]),), options={"force_fp16": True})
    assert float32_layers(lowered) == [False, True, False]
    assert_matches_eager(run, lowered.buffer, model, (torch.tensor([2, 3]),), tolerance=1e-2)


def test_a_program_with_no_example_is_warned_of():
    program = export(seeded(nn.Linear(32, 4)), X)
    program.example_inputs = None
    (warning,) = by_lower(program, force_fp16=True)[1].warnings
    assert "give calibration" in warning


@on_each_runner
def test_scales_that_underflow_in_fp16_keep_their_layer_in_float32(run):
    model = layers(lambda m, x: m.c(m.b(m.a(x)).tanh()))
    # The second layer makes up for the first one's huge outputs, and int8's scales are far below its weights.
    model.a.weight.data *= 500
    model.b.weight.data /= 5e4
    model.b.weight.data[0] *= 1e4
    model.b.bias.data.zero_()
    model.c.weight.data[:, 0] = 0
    model.c.bias.data.zero_()
    lowered = ptekit.lower(model, (X,), quantize="int8", options={"force_fp16": True})
    assert_matches_eager(run, lowered.buffer, model, (X,), tolerance=2e-2)


@on_each_runner
def test_a_call_between_two_in_float32_stays_so_if_casts_cost_more(run):
    model = seeded(nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(6))))
    x = randn(1, 8, 32, 32)
    lowered = ptekit.lower(model, (x,), options={"force_fp16": True, "float32_modules": "0,2"})
    convolutions = [call for call in vulkan_graphs(lowered.buffer)[0].calls if "conv" in call.name]
    assert [call.result.dtype == torch.float32 for call in convolutions][:3] == [True] * 3
    assert "casts would cost more" in str(lowered.report.notes)
    assert_matches_eager(run, lowered.buffer, model, (x,), tolerance=1e-2)
