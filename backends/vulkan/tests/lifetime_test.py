"""Verdicts are cached for one export, and a loaded payload for one simulation."""

import pytest
from executorch.exir import to_edge
from torch import nn

import ptekit
from ptekit.backends.vulkan import VulkanPartitioner, verdict
from ptekit.backends.vulkan.reference import interpreter
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.runners import simulate

X = randn(2, 3)
MODEL = nn.Sequential(*[nn.Tanh()] * 5)


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)

    def counting(*args):
        calls.append(None)
        return original(*args)

    monkeypatch.setattr(module, name, counting)
    return calls


@pytest.mark.parametrize(
    "lower",
    [
        lambda partitioner: ptekit.lower(MODEL, (X,), partitioner),
        lambda partitioner: to_edge(export(MODEL, X)).to_backend(partitioner),
    ],
)
def test_equal_calls_share_one_trial_in_each_export(lower, monkeypatch):
    trials, partitioner = counted(monkeypatch, verdict, "_try_lowering"), VulkanPartitioner()
    for exports in (1, 2):
        lower(partitioner)
        assert len(trials) == exports


def test_a_simulation_loads_each_payload_once(monkeypatch):
    loads = counted(monkeypatch, interpreter, "deserialize")
    simulate(ptekit.lower(MODEL, (X,)).buffer, [[X]] * 3)
    assert len(loads) == 1
