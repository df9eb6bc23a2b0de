"""After a data-dependent size, the model returns to the GPU, and is right for every size in its bound."""

import io
import logging

import pytest
import torch
from torch import nn

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.flows import by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import loaded_on, on_each_runner

X = randn(10, 8)
COUNTS = torch.tensor([2, 1, 3, 0, 2, 1, 1, 4, 2, 1])
NONE = torch.zeros(10, dtype=torch.int64)
ONE = NONE.index_fill(0, torch.tensor([3]), 1)
# These calls select some rows, none, one, all, and some again.
CALLS = [(X, counts) for counts in (COUNTS, NONE, ONE * 2, NONE + 4, COUNTS.flip(0))]
HEAVY = ("linear", "addmm", "conv", "layer_norm", "softmax", "attention", "bmm")


def with_layers(function):
    layers = {
        "first": nn.Linear(8, 8),
        "second": nn.Linear(8, 8),
        "conv": nn.Conv1d(8, 8, 3, padding=1),
        "block": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    }
    return seeded(Function(function, **layers))


def lower(model, **settings):
    return ptekit.lower(model, CALLS[0], options={"keep_small_partitions": True}, **settings)


def cpu_operators(lowered):
    return [operator.operator for operator in lowered.report.cpu_operators]


def durations(m, x, counts):
    frames = m.first(x)[None].repeat_interleave(counts, dim=1)
    torch._check(frames.shape[1] <= 40)
    return m.conv(m.block(frames).transpose(1, 2)).relu()


def alignment(m, x, counts):
    total = counts.sum().item()
    torch._check(total >= 0)
    torch._check(total <= 40)
    has_ended = torch.arange(total)[:, None] >= counts.cumsum(0)
    return m.second(has_ended.float() @ x).flatten()


def prefix(m, x, counts):
    length = counts[0].item()
    torch._check(length >= 0)
    torch._check(length <= 10)
    return m.first(x[:length]) / length, x * length


def rows(m, x, counts):
    (chosen,) = torch.where(counts > 1)
    return m.second(x.index_add(0, chosen, m.first(x[chosen]))), chosen


PROGRAMS = {
    "attention over a mask": lambda m, x, counts: m.block(m.first(x)[counts > 1][None]),
    "a sum of nothing": lambda m, x, counts: m.second(m.first(x[counts > 1]).sum(0)),
    "a token in front": lambda m, x, counts: m.first(m.second(torch.cat([x[:1], x[counts > 1]]))[1:]),
    "two masks": lambda m, x, counts: m.first(x[counts > 1]) @ m.second(x[counts < 3]).t(),
    "two masks joined": lambda m, x, counts: m.first(torch.cat([x[counts > 1], x[counts > 2]])[:4]),
    "nonzero": rows,
    "a length from item": prefix,
    "a range from item": alignment,
}


@on_each_runner
@pytest.mark.parametrize("name", PROGRAMS)
def test_layers_after_a_size_that_may_be_zero_are_delegated(name, run):
    model = with_layers(PROGRAMS[name])
    lowered = lower(model)
    assert not [operator for operator in cpu_operators(lowered) if any(word in operator for word in HEAVY)]
    assert_matches_eager(run, lowered.buffer, model, *CALLS, tolerance=1e-4)


@on_each_runner
def test_only_the_repeat_of_durations_stays_on_the_cpu(run):
    model = with_layers(durations)
    lowered = ptekit.lower(model, CALLS[0])
    assert cpu_operators(lowered) == ["aten.repeat_interleave.Tensor"]
    with loaded_on(run, lowered.buffer) as call, torch.no_grad():
        for counts in (COUNTS, ONE, NONE + 4):
            assert_close(call(X, counts), model(X, counts), 1e-4)
    # The convolution takes no empty input, and 50 frames are too many.
    for counts in (NONE, NONE + 5):
        with loaded_on(run, lowered.buffer) as call, pytest.raises((CallRejected, ptekit.PtekitError)):
            call(X, counts)


@on_each_runner
@pytest.mark.parametrize("count", [5, -1, 10**6])
def test_a_size_out_of_bounds_is_refused_before_a_delegate_gets_it(count, run):
    buffer = lower(with_layers(alignment)).buffer
    with loaded_on(run, buffer) as call, pytest.raises(CallRejected):
        call(X, NONE + count)


@on_each_runner
def test_sizes_that_the_model_takes_for_equal_are_checked(run):
    model = Function(lambda x, counts: x[counts > 1].exp() + x[counts < 2].sin())
    with loaded_on(run, lower(model).buffer) as call:
        assert_close(call(X, COUNTS), model(X, COUNTS))
        with pytest.raises(CallRejected):
            call(X, ONE * 2)


@on_each_runner
def test_a_mask_over_a_dynamic_axis(run):
    model = with_layers(lambda m, x, counts: m.first(x[counts > 1]) @ x.t())
    lowered = ptekit.lower(
        export(model, X, COUNTS, dynamic=[{0: 12}, {0: 12}]), options={"keep_small_partitions": True}
    )
    assert "aten.matmul.default" not in cpu_operators(lowered)
    calls = [*CALLS, (X[:3], COUNTS[:3]), (X[:2], NONE[:2])]
    assert_matches_eager(run, lowered.buffer, model, *calls, tolerance=1e-4)


@on_each_runner
def test_the_standard_flow_keeps_such_sizes_on_the_cpu(run):
    # Its file has neither the checks nor the padding that a delegate would need.
    model = with_layers(lambda m, x, counts: m.first(x[counts > 1]))
    buffer, report = by_transform_and_lower(export(model, X, COUNTS))
    assert not any(
        "linear" in name or "addmm" in name for each in report.partitions for name in each.operators
    )
    assert_matches_eager(run, buffer, model, *CALLS)


class Frames(nn.Module):
    def forward(self, x, counts):
        frames = x[None].repeat_interleave(counts, dim=1)
        return frames.sin()


class Range(nn.Module):
    def forward(self, x, counts):
        total = counts.sum().item()
        return torch.arange(total) * 2


class Choice(nn.Module):
    def forward(self, x, counts):
        return x if counts.sum() > 3 else -x


@pytest.mark.parametrize(
    ("model", "line", "advice"),
    [
        (Frames(), "frames = x[None]", "torch._check(frames.shape[1] <= 1000)"),
        (Range(), "total = counts.sum()", "torch._check(total <= 1000)"),
        (Choice(), "return x if", "torch.cond"),
    ],
)
def test_what_cannot_be_planned_gets_one_short_message(model, line, advice, capfd, monkeypatch):
    handler = logging.StreamHandler(log := io.StringIO())
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [handler])
    with pytest.raises(ptekit.PtekitError) as raised:
        ptekit.lower(model, CALLS[0])
    message = str(raised.value)
    assert "data_sizes_test.py" in message and line in message and advice in message
    assert len(message.splitlines()) <= 3
    assert "def forward" not in capfd.readouterr().err
    assert "Traceback" not in log.getvalue()
