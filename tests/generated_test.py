"""Samples of the three generated suites. Each has a benchmark of its name that runs far more."""

import pytest

from ptekit.tests.support import mutations, op_info, whole_programs
from ptekit.tests.support.runners import on_each_runner, real_runtime

# Each of these seeds has exposed a fault: a wrong file, or a failed export.
REGRESSION_SEEDS = (7, 10, 16, 17, 32, 85, 86, 88, 186, 194)


@on_each_runner
@pytest.mark.parametrize("seed", sorted({*range(12), *REGRESSION_SEEDS}))
def test_a_whole_program_is_right(seed, run):
    outcome, detail = whole_programs.outcome(seed, run)
    assert outcome in (whole_programs.RIGHT, whole_programs.BRANCHES), detail


@on_each_runner
def test_op_info_on_vulkan(run):
    names = ("abs", "add", "as_strided_copy", "cat", "masked_fill", "maximum", "trunc", "where")
    operators = [info for info in op_info.op_db if info.name in names]
    results = list(op_info.outcomes(run, "vulkan", 1, operators))
    assert [result for result in results if result[1] in op_info.FAULTS] == []
    assert sum(outcome == op_info.FULLY_DELEGATED for _, outcome, _ in results) > 15


@pytest.mark.extended
def test_op_info_on_the_cpu():
    results = list(op_info.outcomes(real_runtime, "cpu", 1, op_info.op_db[::25]))
    assert [result for result in results if result[1] in op_info.FAULTS] == []
    assert sum(outcome == op_info.ON_THE_CPU for _, outcome, _ in results) > 25


def test_verify_catches_damage():
    results = [mutations.outcome(seed) for seed in range(20)]
    assert [damage for damage, differs, is_caught in results if differs and not is_caught] == []
    assert sum(differs for _, differs, _ in results) > 14
