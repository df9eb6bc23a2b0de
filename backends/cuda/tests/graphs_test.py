"""CUDA graphs: the real runtime captures a method in the simulator, and replays it."""

import pytest
import torch
from torch import nn

import ptekit
from ptekit.backends.cuda.tests.programs import kernels, lower
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.cuda_simulator import capturing_simulator
from ptekit.tests.support.models import Function, randn, seeded

WARM_UP_CALLS = 3


def running_sum():
    def step(m, x, position):
        m.rows.index_copy_(0, position, m.layer(x).tanh())
        return m.rows.sum(0)

    return Function(step, layer=seeded(nn.Linear(16, 16)), rows=torch.zeros(8, 16))


def test_a_replayed_method_follows_its_inputs_and_its_state():
    calls = [(randn(1, 16, seed=seed), torch.tensor([seed])) for seed in range(7)]
    lowered = lower(running_sum(), *calls[0], method_name="decode")
    results = capturing_simulator.results(lowered, [("forward", inputs) for inputs in calls])

    model = running_sum()
    expected = [(each.name, each.grid) for each in results[0].launches]
    assert len(expected) == sum(kernel.launches for kernel in kernels(lowered)) > 1
    for number, (inputs, result) in enumerate(zip(calls, results, strict=True)):
        assert_close(result.outputs, model(*inputs).detach())
        # The captured call runs each kernel once, since capturing runs none.
        assert [(each.name, each.grid) for each in result.launches] == expected
        assert {each.is_replayed for each in result.launches} == {number >= WARM_UP_CALLS}


@pytest.mark.extended
def test_a_method_of_dynamic_size_fails_once_it_is_replayed():
    model = Function(lambda x: x.cos() * 3)
    lowered = lower(model, randn(4, 8), dynamic=[{0: 8}], method_name="decode")
    with capturing_simulator.loaded(lowered) as call:
        for rows in (2, 3, 4, 5, 5):
            assert_close(call(randn(rows, 8)), model(randn(rows, 8)))
        with pytest.raises(ptekit.PtekitError, match="runtime rejected the call"):
            call(randn(6, 8))
