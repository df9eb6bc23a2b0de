"""A dynamic program is right at every size in its range, or its export is refused with the cause."""

import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.flows import by_to_backend, by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import loaded_on, on_each_runner, real_runtime

ON_THE_CPU = {"operator_allowlist": []}


def lowered(function, dim, size=11, **options):
    model = function if isinstance(function, nn.Module) else Function(function)
    return ptekit.lower(model, (randn(2, size),), dynamic_shapes=(({1: dim},),), options=options)


ARITHMETIC = {
    "remainder of a negative": lambda x, n: F.pad(x, (0, -n % 8)),
    "remainder by a negative": lambda x, n: x * ((n - 9) % -4),
    "remainder that is negative at size 1": lambda x, n: x * ((n - 2) % 3),
    "remainder of a float": lambda x, n: x * ((n - 7) * 0.5 % 2),
    "remainder in a decomposition": lambda x, n: x.roll(20, 1),
    "quotient of a negative": lambda x, n: x * ((3 - n) // 2),
    "floor": lambda x, n: x * math.floor((n - 7) * 0.7),
    "powers": lambda x, n: x * n**2 + x * n**-1,
    "absolute value": lambda x, n: x * abs(n - 7),
    "bits": lambda x, n: x * ((n - 9) >> 1) + (n << 2) + ((n - 5) & 3),
    "maximum of floats": lambda x, n: x * torch.sym_max(n * 0.5, 3.0),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_sizes_has_pythons_meaning(name):
    model = Function(lambda x: ARITHMETIC[name](x, x.shape[1]))
    buffer = lowered(model, Dim.DYNAMIC(min=1, max=16), **ON_THE_CPU).buffer
    assert_matches_eager(real_runtime, buffer, model, *([randn(2, size)] for size in range(1, 17)))


@on_each_runner
@pytest.mark.parametrize("dim", [Dim.DYNAMIC(min=1, max=20), Dim("n", min=1, max=20)], ids=repr)
def test_padding_to_a_multiple_before_a_convolution(dim, run):
    model = seeded(Function(lambda m, x: m.conv(F.pad(x, (0, -x.shape[1] % 8))), conv=nn.Conv1d(2, 3, 8, 8)))
    assert_matches_eager(run, lowered(model, dim).buffer, model, *([randn(2, n)] for n in (11, 1, 8, 9, 20)))


def test_arithmetic_in_the_standard_flow_is_rewritten_or_refused():
    model = Function(lambda x: F.pad(x, (0, -x.shape[1] % 8)))
    program = export(model, randn(2, 11), dynamic=[{1: 16}])
    assert_matches_eager(real_runtime, by_transform_and_lower(program, **ON_THE_CPU)[0], model, [randn(2, 5)])
    with pytest.raises(ptekit.PtekitError, match="as Python does"):
        by_to_backend(program)


@pytest.mark.parametrize("flow", [by_transform_and_lower, by_to_backend])
def test_the_standard_flow_takes_a_remainder_that_the_range_keeps_positive(flow):
    def rolled(shift, least):
        model = Function(lambda x: x.roll(shift, 1))
        dims = {1: Dim.DYNAMIC(min=least, max=16)}
        program = torch.export.export(model, (randn(2, 11),), dynamic_shapes=((dims,),))
        return flow(program, **ON_THE_CPU)[0], model

    assert_matches_eager(real_runtime, *rolled(1, least=2), [randn(2, 2)])
    assert_matches_eager(real_runtime, *rolled(4, least=4), [randn(2, 4)])
    with pytest.raises(ptekit.PtekitError, match="as Python does"):
        rolled(4, least=3)


def test_arithmetic_that_the_runtime_lacks_is_refused_with_its_line():
    with pytest.raises(ptekit.PtekitError, match=r"pow.*\.py:\d+.*cannot compute this from a dynamic size"):
        lowered(lambda x: x * x.shape[1] ** -0.5, Dim.DYNAMIC(max=16))


@on_each_runner
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_later_trace_fixes_no_size(is_exported, run):
    def forward(m, x):
        m.calls.add_(1)
        return m.conv(x).transpose(1, 2)

    model = seeded(Function(forward, calls=torch.zeros(1), conv=nn.Conv1d(4, 8, 1)))
    if is_exported:
        program = export(model, randn(1, 4, 8), dynamic=[{2: 16}])
        ptekit.lower(program)
        # The first lowering must have left the program's ranges as they were.
        buffer = ptekit.lower(program).buffer
    else:
        buffer = ptekit.lower(model, (randn(1, 4, 8),), dynamic_shapes=(({2: Dim("n", max=16)},),)).buffer
    assert_matches_eager(run, buffer, model, *([randn(1, 4, size)] for size in (6, 8, 16, 1)))


@on_each_runner
def test_a_decomposition_that_holds_for_the_example_alone_is_not_used(run):
    model = Function(lambda x: F.adaptive_avg_pool1d(x, 4) + F.interpolate(x[None], size=8)[0, :, ::2])
    buffer = lowered(model, Dim.DYNAMIC(min=4, max=16), size=8).buffer
    assert_matches_eager(run, buffer, model, *([randn(2, size)] for size in (8, 4, 7, 13, 16)))


def test_an_axis_that_tracing_fixes_is_refused():
    with pytest.raises(ptekit.PtekitError, match=r"fixes axis 1 of inputs_0 at 11.* the model takes 10 too"):
        lowered(lambda x: sum(x.unbind(1)), Dim.AUTO(max=16))
    with pytest.raises(ptekit.PtekitError, match=r"fixes axis 1 of inputs_0 at 11, at .*\.py:\d+"):
        lowered(lambda x: x / math.sqrt(int(x.shape[1])), Dim("n", max=16))
    with pytest.raises(ptekit.PtekitError, match=r"at 11, at .*dynamic_sizes_test\.py:\d+: .*fftfreq"):
        lowered(lambda x: x * torch.fft.fftfreq(x.shape[1]), Dim("n", max=16))


@on_each_runner
def test_an_axis_that_has_only_one_valid_size_becomes_static(run):
    model = seeded(Function(lambda m, x: m.linear(x), linear=nn.Linear(11, 3)))
    with loaded_on(run, lowered(model, Dim.AUTO(max=16), check_inputs=False).buffer) as call:
        assert_close(call(randn(2, 11)), model(randn(2, 11)))
        with pytest.raises(ptekit.PtekitError):
            call(randn(2, 6))


def both_axes(function, example):
    dims = {0: Dim.DYNAMIC(min=2, max=32), 1: Dim.DYNAMIC(min=2, max=32)}
    return ptekit.lower(Function(function), (example,), dynamic_shapes=((dims,),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] * x.shape[1] < 64 else x + 1,
        lambda x: x * 2 if x.shape[0] * x.shape[1] == 391 else x + 1,
        lambda x: x * 2 if x.shape[0] < 5 and x.shape[1] < 5 else x + 1,
        lambda x: x * 2 if x.shape[0] + 3 < x.shape[1] else x + 1,
    ],
)
def test_a_branch_on_several_sizes_is_refused(function):
    with pytest.raises(ptekit.PtekitError, match=r"another path.*dynamic_sizes_test\.py:\d+"):
        both_axes(function, randn(32, 32))


@pytest.mark.parametrize(
    "is_special",
    [
        lambda rows, columns: rows == 1 and columns < 4,
        lambda rows, columns: rows == 1 and columns > 20,
        lambda rows, columns: columns % 5 == 0 and rows == 1,
    ],
)
def test_a_branch_on_size_1_and_on_another_size_is_refused(is_special):
    model = Function(lambda x: x * 2 if is_special(*x.shape) else x + 1)
    dims = {0: Dim.DYNAMIC(min=1, max=32), 1: Dim.DYNAMIC(min=2, max=32)}
    with pytest.raises(ptekit.PtekitError, match=r"is 1 .*another path"):
        ptekit.lower(model, (randn(8, 8),), dynamic_shapes=((dims,),))


def branching_on(is_special, special=lambda x: x * 2):
    return Function(lambda x: special(x) if is_special(*x.shape) else x + 1)


def lowered_from_size_1(model, *largest, **dims):
    """Lowers with each axis from 1 to its largest size, unless `dims` has a range for it, as `axis_0`."""
    ranges = [dims.get(f"axis_{n}", Dim.DYNAMIC(min=1, max=size)) for n, size in enumerate(largest)]
    example = randn(*(4, 8, 6)[: len(largest)])
    return ptekit.lower(model, (example,), dynamic_shapes=((ranges,),), options=ON_THE_CPU)


def count_true(*conditions):
    """Tests every condition, where `and` would stop at the first that fails."""
    return sum(1 for condition in conditions if condition)


# The largest size of each axis, and a condition that no corner of that range meets.
NARROW_BRANCHES = {
    "one size": ((8, 64), lambda a, b: a == 1 and b == 7),
    "one size of many": ((8, 30_000), lambda a, b: a == 1 and b == 777),
    "a remainder": ((8, 64), lambda a, b: a == 1 and b % 16 == 5),
    "a band": ((8, 2000), lambda a, b: a == 1 and b > 1000 and b < 1003),
    "an inequality for size 1": ((8, 64), lambda a, b: not a > 1 and b == 7),
    "a quotient for size 1": ((8, 64), lambda a, b: not a // 2 and b == 7),
    "one formula": ((8, 64), lambda a, b: (a == 1) & (b == 7)),
    "a whole shape": ((8, 64), lambda a, b: (a, b) == (1, 7)),
    "a product that needs a 1": ((8, 64), lambda a, b: a * b == 3),
    "int() of a size": ((8, 64), lambda a, b: a == 1 and int(b) == 23),
    "a size as a key": ((8, 64), lambda a, b: a == 1 and b in {23: None}),
    "three axes": ((8, 64, 32), lambda a, b, c: a == 1 and b == 7 and c == 19),
    "two axes at 1": ((8, 64, 32), lambda a, b, c: a == 1 and b == 1 and c == 19),
    "exactly two axes at 1": ((8, 64, 32), lambda a, b, c: a == 1 and b == 1 and 9 < c < 12),
    "size 1 in the middle": ((8, 64, 32), lambda a, b, c: b == 7 and a == 1 and c == 19),
    "two sizes that are related": ((8, 64, 32), lambda a, b, c: a == 1 and b == 2 * c + 1),
    "separate tests": ((8, 64, 32), lambda a, b, c: count_true(a == 1, b == 7, c == 19) == 3),
}


@pytest.mark.parametrize("name", NARROW_BRANCHES)
def test_a_narrow_branch_behind_size_1_is_refused(name):
    largest, is_special = NARROW_BRANCHES[name]
    with pytest.raises(ptekit.PtekitError, match=r"is 1\b.*another path.*dynamic_sizes_test\.py:\d+"):
        lowered_from_size_1(branching_on(is_special), *largest)


def test_a_narrow_branch_behind_size_1_is_found_with_named_and_derived_dims():
    model = branching_on(lambda rows, columns: rows == 1 and columns == 14)
    dims = {"axis_0": Dim("rows", min=1, max=8), "axis_1": 2 * Dim("half", min=1, max=32)}
    with pytest.raises(ptekit.PtekitError, match=r"is 1 and axis 1 of inputs_0 is 14: .*another path"):
        lowered_from_size_1(model, 8, 64, **dims)


def test_a_narrow_branch_behind_size_1_is_found_after_control_flow():
    branching = branching_on(lambda rows, columns: rows == 1 and columns == 7)
    model = Function(lambda x: branching(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))))
    with pytest.raises(ptekit.PtekitError, match=r"is 1 and axis 1 of inputs_0 is 7: .*another path"):
        lowered_from_size_1(model, 8, 64)


def test_a_narrow_branch_behind_size_1_starts_an_open_range_at_2():
    model = branching_on(lambda rows, columns: rows == 1 and columns == 7)
    buffer = lowered_from_size_1(model, 8, 64, axis_0=Dim.DYNAMIC(max=8)).buffer
    with loaded_on(real_runtime, buffer) as call:
        assert_close(call(randn(2, 1)), model(randn(2, 1)))
        with pytest.raises(CallRejected):
            call(randn(1, 7))


def test_a_narrow_branch_behind_size_1_that_changes_no_result_narrows_nothing():
    model = branching_on(lambda rows, columns: rows == 1 and columns == 7, lambda x: 1 + x)
    buffer = lowered_from_size_1(model, 8, 64).buffer
    assert_matches_eager(real_runtime, buffer, model, [randn(1, 7)], [randn(1, 1)], [randn(8, 7)])


def test_sizes_that_the_model_rejects_behind_size_1_are_rejected_by_the_file():
    def reject(_x):
        raise ValueError("one row of seven")

    branching = branching_on(lambda rows, columns: rows == 1 and columns == 7, reject)
    # Broadcasting makes an axis of size 1 static, which hides the test of it.
    model = Function(lambda x: branching(torch.ones(1, 1) * x))
    with loaded_on(real_runtime, lowered_from_size_1(model, 8, 64).buffer) as call:
        for shape in ((1, 6), (1, 8), (2, 7)):
            assert_close(call(randn(*shape)), model(randn(*shape)))
        with pytest.raises(CallRejected):
            call(randn(1, 7))


def test_looking_behind_size_1_leaves_the_models_state_as_it_was():
    def forward(m, x):
        m.calls.add_(1)
        m.last = m.last + x.sum()
        rows, columns = x.shape
        return m.calls + x if rows == 1 and columns == 7 else x + m.calls

    model = Function(forward, calls=torch.zeros(1), last=torch.zeros(1))
    lowered_from_size_1(model, 8, 64)
    assert (model.calls.item(), model.last.item()) == (0, 0)


@pytest.mark.parametrize("dim", [Dim.DYNAMIC(min=2, max=32), Dim.DYNAMIC(max=32), Dim("n", max=32)], ids=repr)
@pytest.mark.parametrize(
    "example", [randn(2, 16), torch.zeros(2, 16), randn(2, 4)], ids=["random", "zeros", "short"]
)
def test_a_branch_with_small_results_is_refused(dim, example):
    model = Function(lambda x: x * 1e-4 if x.shape[1] < 8 else x * 2e-4)
    with pytest.raises(ptekit.PtekitError, match="another path"):
        ptekit.lower(model, (example,), dynamic_shapes=(({1: dim},),))


@on_each_runner
def test_a_branch_that_changes_no_result_narrows_nothing(run):
    model = Function(lambda x: x + x if x.shape[1] < 8 else x * 2)
    buffer = lowered(model, Dim.DYNAMIC(min=1, max=16), size=4).buffer
    assert_matches_eager(run, buffer, model, *([randn(2, size)] for size in (1, 7, 8, 16)))


@on_each_runner
def test_an_open_range_starts_where_the_trace_is_right(run):
    model = Function(lambda x: x.squeeze(1) * 2)
    with loaded_on(run, lowered(model, Dim.DYNAMIC(max=16)).buffer) as call:
        assert_close(call(randn(2, 2)), model(randn(2, 2)))
        with pytest.raises(CallRejected):
            call(randn(2, 1))


class Branching(nn.Module):
    def forward(self, *, given):
        x = given["images"][0]
        return x * 2 if x.shape[0] * x.shape[1] < 64 else x + 1


def stored(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@on_each_runner
@pytest.mark.parametrize("form", ["in memory", "stored", "stored, with containers", "stored and strict"])
def test_an_exported_program_keeps_its_guards(form, run):
    model = Function(lambda x: Branching()(given={"images": [x]}))
    if form in ("in memory", "stored"):
        program = export(model, randn(16, 16), dynamic=[{0: 16, 1: 16}])
    else:
        shapes = {"given": {"images": [[Dim.DYNAMIC(max=16)] * 2]}}
        inputs = {"given": {"images": [randn(16, 16)]}}
        program = torch.export.export(Branching(), (), inputs, dynamic_shapes=shapes, strict="strict" in form)
    with loaded_on(run, ptekit.lower(program if form == "in memory" else stored(program)).buffer) as call:
        for shape in itertools.product((4, 7, 16), repeat=2):
            if math.prod(shape) >= 64:
                assert_close(call(randn(*shape)), model(randn(*shape)))
            else:
                with pytest.raises(CallRejected):
                    call(randn(*shape))


@on_each_runner
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x[:, :1], x[:, 1:] - x[:, :-1]], 1),
        lambda x: (x[:, 1:] * 2 + 1).sum(1),
        lambda x: x[:, 1:].exp(),
    ],
)
def test_a_tensor_that_is_empty_at_the_least_size(function, run):
    result = lowered(function, Dim.DYNAMIC(min=1, max=16))
    assert "empty where axis 1 of inputs_0 is 1" in result.report.cpu_operators[0].reason
    assert_matches_eager(run, result.buffer, Function(function), *([randn(2, size)] for size in (5, 1, 2)))
    for dim in (Dim.DYNAMIC(min=2, max=16), Dim.DYNAMIC(max=16)):
        report = lowered(function, dim).report
        assert (report.cpu_operators, report.checks[0].requirement) == (
            [],
            "axis 1 of inputs_0 is from 2 to 16",
        )


@pytest.mark.parametrize(
    ("model", "dim", "least"),
    [
        (nn.Tanh(), Dim.DYNAMIC(min=1, max=16), 1),
        (nn.Tanh(), Dim("n", min=2, max=16), 2),
        (nn.Conv1d(2, 2, 2), Dim.DYNAMIC(max=16), 2),
        (nn.AdaptiveAvgPool1d(1), Dim("n", max=16), 1),
    ],
)
def test_an_exported_programs_least_size(model, dim, least):
    report = ptekit.lower(torch.export.export(model, (randn(2, 9),), dynamic_shapes=({1: dim},))).report
    assert (report.cpu_operators, report.checks[0].requirement) == (
        [],
        f"axis 1 of input is from {least} to 16",
    )
