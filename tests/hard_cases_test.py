"""Plain programs that tracing or ExecuTorch would get wrong. Each is right, or refused with its cause."""

import copy
import re
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.flows import by_lower, by_to_backend, by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import on_each_runner, real_runtime

ON_THE_CPU = {"operator_allowlist": []}
STEPS = [[torch.full((3,), float(step))] for step in (1, 2, 3, 4)]


def with_a_foreign_partitioner(program, **options):
    lowered = ptekit.lower(program, backend=["vulkan", XnnpackPartitioner()], options=options)
    return lowered.buffer, lowered.report


through_flows_that_can_edit = pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])


def delay_line(m, x):
    y = x + 10 * m.a + 100 * m.b
    m.b.copy_(m.a)
    m.a.copy_(x)
    return y


def delay_line_through_views(m, x):
    y = x + 10 * m.a + 100 * m.b
    m.b.view(1, 3).copy_(m.a.view(1, 3)[:, :])
    m.a.copy_(x)
    return y


def swap(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(old + x)
    return old


def old_value_of_an_assigned_buffer(m, x):
    old = m.a
    m.a = m.a + x
    return old, old.view(3, 1)


def written_parameter(m, x):
    with torch.no_grad():
        m.p.mul_(0.5).add_(x)
    return m.p * 1


def state_under_two_names(m, x):
    m.a.add_(x)
    m.also_a.mul_(2)
    return m.a + m.also_a


def delay_line_by_assignment(m, x):
    y = x + 10 * m.a + 100 * m.b
    m.a, m.b = x, m.a
    return y


STATEFUL = [
    delay_line,
    delay_line_through_views,
    swap,
    old_value_of_an_assigned_buffer,
    written_parameter,
    state_under_two_names,
]


def stateful(function):
    a = torch.zeros(3)
    return Function(function, a=a, also_a=a, b=torch.ones(3), p=nn.Parameter(torch.ones(3)))


def assert_steps_match(run, program, function):
    eager = stateful(function)
    for inputs, outputs in zip(STEPS, run(program, STEPS), strict=True):
        with torch.no_grad():
            assert_close(outputs, eager(*copy.deepcopy(inputs)))


def test_the_delay_line_gives_1_12_123():
    model = Function(delay_line, a=torch.zeros(3), b=torch.zeros(3))
    lowered = ptekit.lower(model, STEPS[0], options=ON_THE_CPU)
    assert [outputs[0][0] for outputs in real_runtime(lowered.buffer, STEPS[:3])] == [1, 12, 123]


@on_each_runner
@through_flows_that_can_edit
@pytest.mark.parametrize("function", STATEFUL)
def test_state(function, flow, run):
    assert_steps_match(run, flow(export(stateful(function), *STEPS[0]))[0], function)


@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower, with_a_foreign_partitioner])
@pytest.mark.parametrize("function", STATEFUL)
def test_state_on_the_cpu(function, flow):
    assert_steps_match(real_runtime, flow(export(stateful(function), *STEPS[0]), **ON_THE_CPU)[0], function)


@pytest.mark.parametrize("function", [delay_line, written_parameter])
@pytest.mark.extended
def test_state_on_cuda(function):
    assert_steps_match(cuda_simulator, ptekit.lower(stateful(function), STEPS[0], "cuda"), function)


@on_each_runner
@pytest.mark.parametrize("place", [lambda model: model, nn.Sequential], ids=["outermost", "inner"])
@pytest.mark.parametrize("function", [delay_line_by_assignment, old_value_of_an_assigned_buffer])
def test_buffers_that_are_assigned(function, place, run):
    model = stateful(function)
    assert_steps_match(run, ptekit.lower(place(model), STEPS[0]).buffer, function)
    assert (model.a.tolist(), model.b.tolist()) == ([0] * 3, [1] * 3)


def test_a_buffer_that_grows_is_refused():
    def remember(m, x):
        m.seen = torch.cat([m.seen, x])
        return m.seen.sum()

    with pytest.raises(ptekit.PtekitError, match=r"does not trace how the model changes 0\.seen"):
        ptekit.lower(nn.Sequential(Function(remember, seen=torch.ones(1))), STEPS[0])


@on_each_runner
def test_to_backend_keeps_a_written_parameter_and_refuses_what_it_cannot_fix(run):
    assert_steps_match(
        run,
        by_to_backend(export(stateful(written_parameter).requires_grad_(False), *STEPS[0]))[0],
        written_parameter,
    )
    with pytest.raises(ptekit.PtekitError, match=r"b takes the value of .*a.*Use ptekit\.lower"):
        by_to_backend(export(Function(delay_line, a=torch.zeros(3), b=torch.zeros(3)), *STEPS[0]))


def test_state_that_overlaps_is_refused():
    storage = torch.zeros(4)
    model = Function(state_under_two_names, a=storage[:3], also_a=storage[1:])
    with pytest.raises(ptekit.PtekitError, match="a and also_a overlap in memory"):
        ptekit.lower(export(model, *STEPS[0]))


@on_each_runner
def test_an_input_written_with_another(run):
    model = Function(lambda a, b: a.copy_(b) + b.mul_(2))
    (outputs,) = run(ptekit.lower(model, (randn(3), randn(3, seed=1))).buffer, [STEPS[0] + STEPS[2]])
    assert [each[0] for each in outputs] == [3, 6, 9]


@on_each_runner
def test_example_inputs_that_alias(run):
    model, x = Function(lambda a, b: a - 2 * b), torch.ones(3)
    assert run(ptekit.lower(model, (x, x)).buffer, [[x * 10, x]])[0][0].tolist() == [8] * 3


@through_flows_that_can_edit
def test_a_program_that_was_exported_with_aliases_is_refused(flow):
    x = torch.ones(3)
    with pytest.raises(ptekit.PtekitError, match="inputs_0 and inputs_1 shared their memory"):
        flow(export(Function(lambda a, b: a - 2 * b), x, x))


def lowered_with_range(function, dim):
    return ptekit.lower(Function(function), (randn(2, 16),), dynamic_shapes=(({1: dim},),))


@on_each_runner
@pytest.mark.parametrize(
    "dim", [Dim.DYNAMIC(min=1, max=16), Dim.DYNAMIC(max=16), Dim("n", min=2, max=16)], ids=repr
)
@pytest.mark.parametrize("function", [lambda x: x[:, -8:].mean(1), lambda x: x[:, :5].sin() * 2])
def test_a_slice_that_is_clipped_in_part_of_the_range(function, dim, run):
    lowered = lowered_with_range(function, dim)
    assert lowered.report.warnings == []
    calls = [[randn(2, size)] for size in (16, 9, 8, 4, 2, 1) if size >= (dim.min or 2)]
    assert_matches_eager(run, lowered.buffer, Function(function), *calls)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.squeeze(1), r"axis 1 of inputs_0 is 1: aten\.squeeze.*\.py:\d+.*shape \[2\]"),
        (
            lambda x: x * 2 if x.shape[1] % 2 else x,
            r"is 1: the model takes another path.*hard_cases_test\.py:\d+",
        ),
        (lambda x: x * 2 if x.shape[1] < 6 else x, "another path"),
        (lambda x: x * 2 if x.shape[1] == 1 else x, "another path"),
    ],
)
def test_a_range_that_one_trace_cannot_cover_is_refused(function, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        lowered_with_range(function, Dim.DYNAMIC(min=1, max=16))


def test_sizes_that_eager_rejects_too_are_no_fault():
    assert (
        lowered_with_range(lambda x: x.view(2, -1, 4).sum(2), Dim.DYNAMIC(min=1, max=16)).report.warnings
        == []
    )


@through_flows_that_can_edit
def test_an_exported_programs_ranges_are_checked(flow):
    program = torch.export.export(
        Function(lambda x: x.squeeze(0)), (randn(4, 3),), dynamic_shapes=(({0: Dim("n", max=8)},),)
    )
    with pytest.raises(
        ptekit.PtekitError, match=r"wrong where axis 0 of inputs_0 is 1.*Leave such sizes out"
    ):
        flow(program)
    report = flow(export(Function(lambda x: x[:, -8:] * 2), randn(2, 16), dynamic=[{1: 16}]))[1]
    assert re.search(r"axis 1 of inputs_0 is (from|at least) 8", report.text(detailed=True))


INTEGERS = torch.tensor([[20_000_001, -16_777_219, 5], [-7, 16_777_219, 0]])


@on_each_runner
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x < 9, 0.0),
        lambda x: x.masked_fill(x < 9, torch.tensor(2.7)),
        lambda x: (x > 0).masked_fill(x == 0, 0.5),
        torch.trunc,
    ],
)
def test_integers_do_not_pass_through_float32(function, run):
    lowered = ptekit.lower(Function(function), (INTEGERS,))
    assert lowered.report.cpu_operators == []
    assert_matches_eager(run, lowered.buffer, Function(function), [INTEGERS])


HUGE = INTEGERS * 2**32 + 1
AROUND_CPU_KERNELS = {
    "sum": (lambda x: (x.sum(), x.sum(0), x.sum((0, 1), keepdim=True)), HUGE),
    "int32 sum": (lambda x: x.sum(1), INTEGERS.int()),
    "dot product": (lambda x: x[0] @ x[1], INTEGERS),
    "rounding": (lambda x: (x.floor(), x.ceil(), x.trunc(), x.round()), HUGE),
    "remainder": (lambda x: (x % 7, x % -7, x % (x[:1] // 5 + 3)), HUGE),
    "truncation": (lambda x: (x.fmod(7), x.div(-7, rounding_mode="trunc")), HUGE),
    "powers": (lambda x: (x**2, (x * 10) ** 2, x**0), INTEGERS * 7),
    "powers that vary": (lambda n: (n**n, 3**n, (-1) ** (n * 7), n[:, None] ** n), torch.arange(-3, 16)),
    "a large power": (lambda x: (x**65, x**100), torch.arange(-1, 2)),
    "in a branch": (lambda x: torch.cond(x.sum() > 0, lambda y: y % 7, lambda y: y.sum(0) + y, (x,)), HUGE),
    "in the other": (lambda x: torch.cond(x.sum() > 0, lambda y: y % 7, lambda y: y.sum(0) + y, (x,)), -HUGE),
    "nonzero": (lambda x: (x.nonzero(), x.T.nonzero() + 1, x[None].nonzero(as_tuple=True)), INTEGERS),
    "non_blocking": (lambda x: x.to(torch.float64, non_blocking=True), randn(3)),
    "int32 indices": (lambda x: x.gather(1, (x > 0).int()), INTEGERS),
    "running sum of a scalar": (lambda x: x.cumsum(0), randn()),
}


@pytest.mark.parametrize(
    "flow",
    [
        by_lower,
        *(
            pytest.param(flow, marks=pytest.mark.extended)
            for flow in (by_transform_and_lower, with_a_foreign_partitioner)
        ),
    ],
)
@pytest.mark.parametrize("name", AROUND_CPU_KERNELS)
def test_faults_of_cpu_kernels_are_avoided(name, flow):
    function, x = AROUND_CPU_KERNELS[name]
    buffer, report = flow(export(Function(function), x), **ON_THE_CPU)
    assert report.approximations == []
    assert_matches_eager(real_runtime, buffer, Function(function), [x])


def test_what_cannot_be_avoided_is_refused():
    with pytest.raises(ptekit.PtekitError, match=r"sum.*2\*\*24.*ptekit\.lower"):
        by_to_backend(export(Function(torch.sum), INTEGERS), **ON_THE_CPU)
    with pytest.raises(ptekit.PtekitError, match=r"nonzero.*ptekit\.lower"):
        by_to_backend(export(Function(torch.nonzero), INTEGERS))


def test_a_number_that_tracing_fixes_is_warned_of_and_checked():
    lowered = ptekit.lower(Function(torch.add), (randn(3), 2), options=ON_THE_CPU)
    assert lowered.report.warnings[0].startswith("input inputs_1 is fixed at 2")
    with pytest.raises(ptekit.PtekitError):
        real_runtime(lowered.buffer, [[randn(3), 3]])


class Dropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("model", [Dropping(), nn.LSTM(3, 3, 2, dropout=0.5)], ids=type)
def test_training_mode_is_refused(model):
    with pytest.raises(ptekit.PtekitError, match="is in training mode"):
        ptekit.lower(model.train(), (randn(2, 3),))
    assert ptekit.lower(model.eval(), (randn(2, 3),)).report.warnings == []


@pytest.mark.parametrize(
    ("model", "inputs", "dynamic_shapes", "message"),
    [
        (nn.ReLU(), (torch.ones([1] * 18),), None, "has 18 axes"),
        (Function(lambda x, n: x * n), (randn(3), 4), ((None, Dim.DYNAMIC),), "is a dynamic number"),
        (
            nn.Linear(4, 2),
            (torch.ones(8, 4, dtype=torch.int64),),
            None,
            r"does not run on the inputs \(int64",
        ),
        (
            Function(lambda x: x.repeat_interleave(x)),
            (INTEGERS[0] * 0,),
            None,
            r"repeat_interleave.*\.py:\d+",
        ),
        (
            Function(lambda x, n: x.new_ones(n.item())),
            (randn(3), torch.tensor(2)),
            None,
            r"\.py:\d+.*no upper bound",
        ),
    ],
)
def test_what_could_not_run_is_refused_with_its_cause(model, inputs, dynamic_shapes, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.lower(model, inputs, dynamic_shapes=dynamic_shapes)


def test_linear_algebra_that_checks_its_result_is_refused_with_its_line():
    with pytest.raises(ptekit.PtekitError, match=r"(?s)no CPU kernel.*linalg_inv.*\.py:\d+"):
        ptekit.lower(Function(lambda x: torch.linalg.inv(x)), (torch.eye(3),))


@on_each_runner
def test_a_quote_in_a_modules_name(run):
    model = nn.Sequential()
    model.add_module('the "first"', seeded(nn.Linear(3, 2)))
    assert_matches_eager(run, ptekit.lower(model, (randn(3),)).buffer, model, [randn(3)])


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


IMAGE = randn(1, 3, 5, 5)
LAYOUTS = {
    "weights": lambda: (
        seeded(nn.Sequential(nn.Conv2d(3, 4, 3), Function(lambda x: x.cumsum(1)))).to(
            memory_format=torch.channels_last
        ),
        IMAGE,
    ),
    "state": lambda: (Function(lambda m, x: m.total.add_(x) * 2, total=channels_last(IMAGE * 2)), IMAGE),
    "a transposed example": lambda: (seeded(nn.Linear(3, 2)), randn(3, 4).T),
}


@on_each_runner
@through_flows_that_can_edit
@pytest.mark.parametrize("options", [{}, ON_THE_CPU], ids=["vulkan", "cpu"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_unusual_strides(name, options, flow, run):
    model, x = LAYOUTS[name]()
    buffer, _ = flow(export(model, x), **options)
    calls = [[x.contiguous()]] * 2
    for inputs, outputs in zip(calls, run(buffer, calls), strict=True):
        assert_close(outputs, model(*inputs))


@pytest.mark.parametrize("name", LAYOUTS)
def test_to_backend_refuses_strides_that_a_kernel_would(name):
    with pytest.raises(ptekit.PtekitError, match="different memory orders"):
        by_to_backend(export(*LAYOUTS[name]()))


def test_a_channels_last_input_that_meets_a_contiguous_one_on_the_cpu():
    model, inputs = Function(lambda x, y: (x.sin() + y).atan()), [channels_last(IMAGE), IMAGE * 2]
    assert_matches_eager(real_runtime, by_lower(export(model, *inputs), **ON_THE_CPU)[0], model, inputs)


def test_a_quantized_operator_on_the_cpu_needs_no_import():
    import_module("torch.ao.quantization.fx._decomposed")
    dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
    state = {"scales": torch.tensor([0.5, 2.0]), "zeros": torch.tensor([0, 1])}
    model = Function(lambda m, q: dequantize(q, m.scales, m.zeros, 0, -128, 127, torch.int8), **state)
    q = torch.arange(6, dtype=torch.int8).view(2, 3)
    assert_matches_eager(real_runtime, ptekit.lower(model, (q,)).buffer, model, [q])
