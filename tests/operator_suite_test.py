"""A sample of the operator suite in ExecuTorch's wheel. `//benchmarks:operator_suite` runs all of it."""

from ptekit.tests.support.operator_suite import FAULTS, FULLY_DELEGATED, outcomes
from ptekit.tests.support.runners import on_each_runner


@on_each_runner
def test_none_is_wrong_and_most_are_on_the_gpu(run):
    results = list(outcomes(run, every=12))
    assert [result for result in results if result[1] in FAULTS] == []
    assert sum(outcome == FULLY_DELEGATED for _, outcome, _ in results) > 0.6 * len(results) > 40
