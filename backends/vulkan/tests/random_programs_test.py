"""Random programs give eager's answers, under random options."""

import os

import pytest

from ptekit.backends.vulkan.tests.random_programs import random_case
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import FLOWS, by_lower
from ptekit.tests.support.runners import on_each_runner

# This seed adds two symbolic sizes, which fusion must not take for arithmetic on tensors.
ADDS_SIZES = 349
# With this seed, a piece of a transposed convolution is as large as the whole.
CANNOT_SHRINK = 193
SEEDS = sorted({*range(int(os.environ.get("PTEKIT_RANDOM_PROGRAMS", "60"))), ADDS_SIZES, CANNOT_SHRINK})


@on_each_runner
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed, run):
    case = random_case(seed)
    # The standard flow is several times slower, so it gets a sample.
    flow = FLOWS[seed % 10] if seed % 10 < len(FLOWS) else by_lower
    buffer, report = flow(case.program, **case.options)
    # A cumulative sum is the one step that has nothing for the GPU.
    assert report.partitions
    assert_matches_eager(run, buffer, case.model, *case.calls, tolerance=1e-4)
