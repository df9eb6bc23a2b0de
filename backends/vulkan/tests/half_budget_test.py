"""What `force_fp16` leaves in float32: by rule, by name, and by calibration."""

import pytest
import torch
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

X = randn(4, 32)


def layers(function):
    return Function(function, **{name: seeded(nn.Linear(32, 32), seed) for seed, name in enumerate("abc")})


def lower(model, calibration=None, **options):
    return ptekit.lower(model, (X,), options={"force_fp16": True, **options}, calibration=calibration)


def wide_layers(lowered):
    calls = (call for call in vulkan_graphs(lowered.buffer)[0].calls if call.name == "aten.linear.default")
    return [call.results[0].dtype == torch.float32 for call in calls]


def test_the_report_names_what_stays_float32_and_why():
    lowered = lower(layers(lambda m, x: m.c(m.b(m.a(x).sin().exp().neg()))), float32_modules="c,nowhere")
    assert wide_layers(lowered) == [False, False, True]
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
    assert wide_layers(lowered)[1:] == [True, False]
    assert_matches_eager(run, lowered.buffer, model, (X,), tolerance=1e-2)


@on_each_runner
@pytest.mark.parametrize(
    ("budget", "expected"), [(1, [False] * 3), (1e-2, [True, False, False]), (1e-5, [True] * 3)]
)
def test_calibration_keeps_the_layers_that_lose_most_within_the_budget(budget, expected, run):
    # The sine of a large number needs all its digits.
    model = layers(lambda m, x: m.c(m.b(m.a(x).sin())))
    model.a.weight.data *= 20
    lowered = lower(model, [X, randn(4, 32, seed=1)], fp16_error_budget=budget)
    assert wide_layers(lowered) == expected
    assert_matches_eager(run, lowered.buffer, model, (X,), tolerance=max(budget, 5e-5))
