"""State that is no buffer becomes one, or the export is refused with the name of the variable."""

import copy
import itertools
import random
import types
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.runners import on_each_runner, real_runtime

CALLS = [[randn(3, seed=seed)] for seed in range(7)]


class Holder(nn.Module):
    """A module whose state is in plain attributes, and not in buffers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, x)


def assigned(m, x):
    m.hidden = m.hidden * 0.5 + x
    return m.hidden * 2


def in_place(m, x):
    return m.hidden.mul_(0.5).add_(x)


def recent(m, x):
    m.history.append(x)
    return sum(m.history)


def made_in_the_first_call(m, x):
    if not hasattr(m, "hidden"):
        m.hidden = torch.zeros_like(x)
    return assigned(m, x)


def starting_as_none(m, x):
    m.hidden = x if m.hidden is None else m.hidden * 0.5 + x
    return m.hidden + 1


def running_mean(m, x):
    m.count += 1
    m.total = m.total + x
    return m.total / m.count


def nested(m, x):
    m.memory.pair["old"], m.memory.pair["new"] = m.memory.pair["new"], x
    return m.memory.pair["old"] - x


def in_a_buffer_that_is_none():
    model = Holder(starting_as_none)
    model.register_buffer("hidden", None)
    return model


KEPT = {
    "an attribute": lambda: Holder(assigned, hidden=torch.ones(3)),
    "an attribute of an inner module": lambda: nn.Sequential(Holder(assigned, hidden=torch.zeros(3))),
    "an attribute written in place": lambda: Holder(in_place, hidden=torch.ones(3)),
    "a full deque": lambda: Holder(recent, history=deque([torch.ones(3), torch.zeros(3)], maxlen=2)),
    "an empty deque": lambda: Holder(recent, history=deque(maxlen=5)),
    "an attribute made in the first call": lambda: Holder(made_in_the_first_call),
    "an attribute that starts as None": lambda: Holder(starting_as_none, hidden=None),
    "a buffer that starts as None": in_a_buffer_that_is_none,
    "a counter": lambda: Holder(running_mean, count=0, total=0),
    "a dict in an object": lambda: Holder(
        nested, memory=types.SimpleNamespace(pair={"old": torch.zeros(3), "new": torch.ones(3)})
    ),
}


def assert_calls_match(run, buffer, model):
    for inputs, outputs in zip(CALLS, run(buffer, CALLS), strict=True):
        assert_close(outputs, model(*copy.deepcopy(inputs)))


@on_each_runner
@pytest.mark.parametrize("name", KEPT)
def test_hidden_state_changes_in_the_file(name, run):
    model = KEPT[name]()
    lowered = ptekit.lower(model, (torch.zeros(3),))
    assert lowered.report.warnings == []
    # The model has been left as it was, so its calls start where the file's do.
    assert_calls_match(run, lowered.buffer, model)
    assert list(model.state_dict()) in ([], ["hidden"])


previous = torch.zeros(3)


def by_a_global(_, x):
    global previous
    difference, previous = x - previous, x
    return difference


def by_a_closure():
    total = torch.zeros(3)

    def add(_, x):
        nonlocal total
        total = total + x
        return total

    return Holder(add)


class ByAClassAttribute(nn.Module):
    peak = torch.zeros(3)

    def forward(self, x):
        ByAClassAttribute.peak = ByAClassAttribute.peak.maximum(x)
        return self.peak * 2


@pytest.mark.parametrize("make", [lambda: Holder(by_a_global), by_a_closure, ByAClassAttribute])
def test_state_outside_the_model(make):
    model = make()
    assert_calls_match(
        real_runtime, ptekit.lower(model, CALLS[0], options={"operator_allowlist": []}).buffer, model
    )


def mean_of_recent(m, x):
    m.history.append(x)
    return torch.stack(list(m.history)).mean(0)


def late(m, x):
    m.count += 1
    return x * 2 if m.count > 1000 else x


def first_input(m, x):
    m.first = x if m.first is None else m.first
    return x - m.first


def toggled(m, x):
    m.is_odd = not m.is_odd
    return x if m.is_odd else -x


def by_an_array(m, x):
    m.scale[0] += 1
    return x * float(m.scale[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Holder(mean_of_recent, history=deque(maxlen=3)), "keeps state in history.*no trace does"),
        (Holder(recent, history=[]), "keeps state in history.*keeps growing"),
        (Holder(late, count=0), "keeps state in count"),
        (Holder(first_input, first=None), "keeps state in first"),
        (Holder(toggled, is_odd=False), "keeps state in is_odd"),
        (Holder(by_an_array, scale=np.ones(1)), "keeps state in scale"),
        (Holder(lambda m, x: x * next(m.steps), steps=itertools.count(1)), "different results for the same"),
        (Holder(lambda _, x: x * random.random()), "different results for the same"),
    ],
)
def test_state_that_no_file_can_keep_is_refused(model, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.lower(model, CALLS[0])


def logged(m, x):
    m.count += 1
    m.seen.append(x)
    m.last = x.sin()
    if m.table is None:
        m.table = torch.arange(3.0)
    return m.last + m.table


@on_each_runner
def test_logs_and_caches_are_no_state(run):
    model = Holder(logged, count=0, seen=[], table=None)
    lowered = ptekit.lower(model, CALLS[0])
    assert (model.count, model.seen, model.table, hasattr(model, "last")) == (0, [], None, False)
    assert (lowered.report.cpu_operators, lowered.report.warnings) == ([], [])
    assert_calls_match(run, lowered.buffer, model)


def test_state_that_methods_share_is_refused():
    total = torch.zeros(3)
    adding = Function(lambda m, x: m.total.add_(x) * 1, total=total)
    reading = Function(lambda m, x: m.total + x, total=total)
    viewing = Function(lambda m, x: m.part + x[1:], part=total[1:])

    def lower_with(other):
        return ptekit.lower({"add": export(adding, *CALLS[0]), "read": export(other, *CALLS[0])})

    with pytest.raises(ptekit.PtekitError, match="add and read share total"):
        lower_with(reading)
    with pytest.raises(ptekit.PtekitError, match="b_part is a view of add/total"):
        lower_with(viewing)
    assert len(lower_with(copy.deepcopy(reading)).report.partitions) == 2
