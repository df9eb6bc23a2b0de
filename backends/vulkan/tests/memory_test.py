"""The scheduler keeps a delegate's memory small."""

import ptekit
from ptekit.backends.vulkan.passes.memory import activation_bytes
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner


@on_each_runner
def test_calls_wait_until_they_are_needed(run):
    def eager_for_branches(x):
        branches = [(x * scale).sin() for scale in range(2, 12)]
        return sum(branches[1:], branches[0])

    model, x = Function(eager_for_branches), randn(16, 16)
    buffer = ptekit.lower(model, (x,)).buffer
    assert_matches_eager(run, buffer, model, [x])
    assert activation_bytes(*vulkan_graphs(buffer)) == 4 * x.nbytes
