"""A file that is called directly, without ptekit, refuses an invalid input and then takes the next call."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.runners import loaded_on, on_each_runner, real_runtime

N = Dim("n", max=16)


def ints(*values):
    return torch.tensor(values)


def asserting(x, count):
    number = count.item()
    torch._check(number >= 0)
    torch._check(number + x.shape[0] <= 8)
    return x * count


def asserting_of_a_result(x):
    torch._check(x.sum().item() > 0)
    torch._assert_async((x < 10).all())
    return x * 2


def asserting_of_a_size(x):
    torch._check(x.shape[0] % 3 != 1)
    return x * 2


def with_table(function):
    return seeded(Function(function, table=nn.Embedding(10, 8)))


# Each case has a model, its dynamic shapes, valid calls (the first is the example), and invalid calls.
CASES = {
    "lower bound": (
        Function(torch.sin),
        ({0: Dim("n", min=3, max=16)},),
        [[randn(5, 2)], [randn(3, 2)], [randn(16, 2)]],
        [[randn(2, 2)], [randn(0, 2)]],
    ),
    "no rows": (Function(torch.sin), ({0: N},), [[randn(5, 2)], [randn(1, 2)]], [[randn(0, 2)]]),
    "axes that trade elements": (
        Function(lambda x: x.sum(1)),
        ({0: N, 1: Dim("m", max=4)},),
        [[randn(5, 3, 4)], [randn(16, 4, 4)]],
        [[randn(2, 8, 4)], [randn(32, 2, 4)], [randn(2, 2, 8)]],
    ),
    "equal sizes": (
        Function(lambda x, y: torch.cat([x, y])),
        ({0: N}, {0: N}),
        [[randn(5, 2), randn(5, 2, seed=1)], [randn(1, 2), randn(1, 2)]],
        [[randn(5, 2), randn(3, 2)], [randn(5, 2), randn(1, 2)]],
    ),
    "derived sizes": (
        Function(lambda x: x * 2),
        ({0: 4 * Dim("k", min=1, max=4) + 1},),
        [[randn(9)], [randn(5)], [randn(17)]],
        [[randn(8)], [randn(1)]],
    ),
    "a size that the model rejects": (
        Function(lambda x: x.view(-1, 4).sum(0)),
        ({0: Dim.DYNAMIC(min=1, max=16)},),
        [[randn(8)], [randn(4)], [randn(16)]],
        [[randn(6)], [randn(1)]],
    ),
    "an input that is shorter than a kernel": (
        seeded(Function(lambda m, x: m.conv(x), conv=nn.Conv1d(2, 3, 5))),
        ({1: N},),
        [[randn(2, 9)], [randn(2, 5)]],
        [[randn(2, 4)], [randn(2, 1)]],
    ),
    "an assertion on a size": (
        Function(asserting_of_a_size),
        ({0: N},),
        [[randn(6)], [randn(2)]],
        [[randn(7)]],
    ),
    "an assertion on an input": (
        Function(asserting),
        ({0: Dim("n", min=2, max=6)}, None),
        [[randn(3), ints(2)], [randn(6), ints(2)]],
        [[randn(3), ints(-1)], [randn(6), ints(3)]],
    ),
    "an assertion on a result": (
        Function(asserting_of_a_result),
        None,
        [[torch.ones(3)]],
        [[-torch.ones(3)], [torch.full((3,), 11.0)]],
    ),
    "embedding": (
        with_table(lambda m, ids: m.table(ids.view(-1, 2))),
        ({0: N},),
        [[ints([1, 2], [3, 4])], [ints([0, 9])]],
        [[ints([1, 500])], [ints([0, 1], [10, 1])], [ints([-1, 2])], [ints([2**32, 2])]],
    ),
    "int32 indices": (
        with_table(lambda m, ids: m.table(ids)),
        None,
        [[ints(0, 9).int()]],
        [[ints(0, 10).int()]],
    ),
    "indices from the end": (
        Function(lambda x, at: x[:, at]),
        ({1: N}, None),
        [[randn(2, 5), ints(0, 4)], [randn(2, 3), ints(-3, 2)]],
        [[randn(2, 3), ints(0, 3)], [randn(2, 3), ints(-4, 0)]],
    ),
    "gather": (
        Function(lambda x, at: x.gather(1, at)),
        None,
        [[randn(1, 5), ints([0, 4])]],
        [[randn(1, 5), ints([0, 5])], [randn(1, 5), ints([0, -1])]],
    ),
    "scatter": (
        Function(lambda x, at: x.index_copy(0, at, x[:2] * 2)),
        None,
        [[randn(5), ints(0, 4)]],
        [[randn(5), ints(0, 5)]],
    ),
    "one_hot": (Function(lambda ids: F.one_hot(ids, 4).float()), None, [[ints(0, 3)]], [[ints(0, 4)]]),
    "a loss's target": (
        Function(F.cross_entropy),
        None,
        [[randn(2, 4), ints(0, 3)], [randn(2, 4), ints(-100, 3)]],
        [[randn(2, 4), ints(0, 4)]],
    ),
    "indices that the model computes": (
        with_table(lambda m, ids: m.table(ids[1:] * 2 - ids[:1])),
        None,
        [[ints(1, 2, 5)]],
        [[ints(1, 2, 6)], [ints(5, 2, 5)]],
    ),
    "indices made of floats": (
        with_table(lambda m, x: m.table((x * 10).long())),
        None,
        [[torch.tensor([0.05, 0.95])]],
        [[torch.tensor([0.05, 1.5])], [torch.tensor([0.05, 1e20])]],
    ),
    "positions beyond a table": (
        with_table(lambda m, x, start: x + m.table(torch.arange(x.shape[0]) + start)),
        ({0: Dim("n", max=8)}, None),
        [[randn(3, 8), ints(2)], [randn(8, 8), ints(2)], [randn(1, 8), ints(9)]],
        [[randn(8, 8), ints(3)], [randn(1, 8), ints(-1)]],
    ),
}


def lowered_case(name, **settings):
    model, shapes, valid, _ = CASES[name]
    return ptekit.lower(model, tuple(valid[0]), dynamic_shapes=shapes and (shapes,), **settings)


def assert_refuses_only_invalid_calls(name, buffer, run):
    model, _, valid, invalid = CASES[name]
    with loaded_on(run, buffer) as call, torch.no_grad():
        for inputs in valid:
            assert_close(call(*inputs), model(*inputs))
        for inputs in invalid:
            with pytest.raises(CallRejected):
                call(*inputs)
            assert_close(call(*valid[0]), model(*valid[0]))


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_invalid_inputs_are_refused(name, run):
    lowered = lowered_case(name, require_full=True)
    assert lowered.report.checks
    assert_refuses_only_invalid_calls(name, lowered.buffer, run)


@pytest.mark.parametrize(
    "name",
    [
        "equal sizes",
        "an assertion on an input",
        "embedding",
        "indices from the end",
        "indices made of floats",
    ],
)
def test_executorchs_own_runtime_runs_the_checks(name):
    buffer = lowered_case(name, backend=[XnnpackPartitioner()]).buffer
    assert_refuses_only_invalid_calls(name, buffer, real_runtime)


def test_checks_come_before_and_after_control_flow():
    def forward(x):
        torch._check(x.sum().item() < 100)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    model = Function(forward)
    options = {"operator_allowlist": []}
    lowered = ptekit.lower(
        model, (randn(4),), dynamic_shapes=(({0: Dim("n", min=2, max=8)},),), options=options
    )
    with loaded_on(real_runtime, lowered.buffer) as call:
        for x in (torch.ones(3), -torch.ones(8)):
            assert_close(call(x), model(x))
        for x in (torch.ones(1), torch.full((2,), 99.0)):
            with pytest.raises(CallRejected):
                call(x)


@on_each_runner
def test_a_refused_call_leaves_the_state_as_it_was(run):
    model = seeded(
        Function(lambda m, ids: m.total.add_(m.table(ids)) * 1, table=nn.Embedding(4, 2), total=randn(1, 2))
    )
    with loaded_on(run, ptekit.lower(model, (ints(1),)).buffer) as call, torch.no_grad():
        with pytest.raises(CallRejected):
            call(ints(4))
        assert_close(call(ints(3)), model(ints(3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.gather(0, x.argmax(0, keepdim=True)),
        lambda m, x: x[torch.arange(x.shape[0]).flip(0)[:1]],
        lambda m, x: m.table((x > 0).long().cumsum(1)),
        lambda m, x: m.table((x.sigmoid() * 9).long()),
    ],
)
def test_indices_that_are_proved_right_take_no_kernel(function):
    report = ptekit.lower(with_table(function), (randn(5, 8),), dynamic_shapes=(({0: N},),)).report
    assert [check.requirement for check in report.checks] == [
        "axis 0 of inputs_0 is from 1 to 16",
        "axis 1 of inputs_0 is 8",
    ]


def test_a_static_program_of_floats_has_no_check():
    assert ptekit.lower(nn.Linear(3, 2), (randn(1, 3),)).report.checks == []


def test_one_option_turns_the_checks_off(tmp_path):
    lowered = lowered_case("embedding", options={"check_inputs": False})
    lowered.save(tmp_path / "m.pte")
    assert lowered.report.checks == []
    assert {step.place for step in ptekit.inspect(tmp_path / "m.pte").method().steps} == {"VulkanBackend"}


def test_tools_tell_checks_from_cpu_operators(tmp_path):
    lowered = lowered_case("embedding")
    lowered.save(path := tmp_path / "m.pte")
    assert "CPU operators   none\nchecks          3, with aten::index_select.out" in str(lowered.report)
    method = ptekit.inspect(path).method()
    assert {step.place for step in method.steps} == {"VulkanBackend"}
    assert [check.requirement for check in method.checks] == [
        check.requirement for check in lowered.report.checks
    ]
    assert list(lowered.delegate_map["forward"]) == [method.steps[0].instruction]
    with (
        ptekit.load(path) as program,
        pytest.raises(ptekit.PtekitError, match="each element of inputs_0 is from 0 to 9"),
    ):
        program(ints([1, 500]))
