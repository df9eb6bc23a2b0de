"""State in the typed graph. Each graph is built by hand, and goes through every pass."""

import random

import pytest
import torch
import torch.nn.functional as F

import ptekit
from ptekit.backends.vulkan import backend
from ptekit.backends.vulkan.ir import State, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import drop_unused_calls
from ptekit.backends.vulkan.kernels.kv_cache import UPDATE_CACHE
from ptekit.backends.vulkan.kernels.movement import VIEW
from ptekit.backends.vulkan.kernels.window import CONVOLUTION
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.matmul import linear
from ptekit.backends.vulkan.ops.movement import permute, view
from ptekit.backends.vulkan.reference import run_payload
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.executorch_reader import named_blobs, parse_pte
from ptekit.tests.support.models import Function, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

SHAPE = (1, 3, 4, 4)
CALLS = [[randn(*SHAPE, seed=seed)] for seed in range(4)]
MATRIX, FILTER, INITIAL = randn(4, 4) / 2, randn(3, 3, 3, 3) / 5, randn(*SHAPE, seed=9)
OPTIONS = [
    {},
    {"storage_type_override": "buffer"},
    {"memory_layout_override": "channels"},
    {"force_fp16": True},
]


class OnTheGpu:
    """The steps that a test's program is made of."""

    def __init__(self, builder):
        self.builder = builder

    def state(self, initial):
        return self.builder.add_state(Weight.of(initial))

    def store(self, state, x):
        self.builder.store(state, x)

    def store_from(self, state, x, position):
        rows = self.builder.call("aten.slice_copy.Tensor", x, 1, position, None, 1)
        self.builder.update(UPDATE_CACHE, rows, state, position)

    def add(self, x, y):
        return add(self.builder, x, y)

    def halve(self, x):
        return multiply(self.builder, x, 0.5)

    def tanh(self, x):
        return unary(self.builder, "aten.tanh.default", x)

    def linear(self, x):
        return linear(self.builder, x, Weight.of(MATRIX))

    def convolve(self, x):
        return self.builder.call(
            CONVOLUTION, x, Weight.of(FILTER), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        )

    def transpose(self, x):
        return permute(self.builder, x, [0, 1, 3, 2])

    def reshape(self, x, shape):
        return view(self.builder, x, shape)


class InEager:
    def __init__(self):
        self._states = {}

    def state(self, initial):
        return self._states.setdefault(initial, initial.clone())

    def store(self, state, x):
        state.copy_(x)

    def store_from(self, state, x, position):
        state[:, position:] = x[:, position:].clone()

    add, tanh = staticmethod(torch.add), staticmethod(torch.tanh)

    def halve(self, x):
        return x / 2

    def linear(self, x):
        return F.linear(x, MATRIX)

    def convolve(self, x):
        return F.conv2d(x, FILTER, padding=1)

    def transpose(self, x):
        return x.mT.clone()

    def reshape(self, x, shape):
        return x.reshape(shape).clone()


@pytest.fixture
def lower(monkeypatch):
    def lower(program, **options):
        def build(_, options):
            builder = Builder(options)
            builder.add_input(x := Tensor(SHAPE))
            builder.graph.outputs = [program(OnTheGpu(builder), x)]
            drop_unused_calls(builder.graph)
            return builder.graph

        monkeypatch.setattr(backend, "lower_program", build)
        return ptekit.lower(Function(torch.sin), (*CALLS[0],), options=options).buffer

    return lower


def assert_follows_eager(run, buffer, program, tolerance=1e-5):
    eager = InEager()
    for (x,), outputs in zip(CALLS, run(buffer, CALLS), strict=True):
        assert_close(outputs, program(eager, x), tolerance)


def written_after_its_last_read(do, x):
    state = do.state(INITIAL)
    y = do.add(state, x)
    do.store(state, do.tanh(x))
    return y


def read_alike_before_and_after(do, x):
    state = do.state(INITIAL)
    before = do.tanh(state)
    do.store(state, x)
    return do.add(before, do.tanh(state))


def scaled_after_a_write(do, x):
    state = do.state(INITIAL)
    y = do.linear(state)
    do.store(state, x)
    return do.halve(y)


def viewed_across_a_write(do, x):
    state = do.state(INITIAL)
    flat, turned = do.reshape(state, (12, 4)), do.transpose(state)
    do.store(state, x)
    return do.add(do.reshape(flat, SHAPE), do.transpose(turned))


def read_in_two_layouts(do, x):
    state = do.state(INITIAL)
    before = do.add(do.linear(state), do.convolve(state))
    do.store(state, do.add(state, x))
    return do.add(before, do.add(do.convolve(state), do.linear(state)))


def delay_line(do, x):
    near, far = do.state(INITIAL), do.state(CALLS[3][0])
    y = do.halve(far)
    do.store(far, near)
    do.store(near, x)
    return y


def cache_rows(do, x):
    cache = do.state(INITIAL)
    before = do.convolve(cache)
    do.store_from(cache, x, 2)
    do.store_from(cache, do.tanh(before), 1)
    return do.add(before, do.convolve(cache))


def returned_as_it_ends(do, x):
    state = do.state(INITIAL)
    do.store(state, do.add(state, x))
    return state


PROGRAMS = [
    *(
        written_after_its_last_read,
        read_alike_before_and_after,
        scaled_after_a_write,
        viewed_across_a_write,
    ),
    *(read_in_two_layouts, delay_line, cache_rows, returned_as_it_ends),
]


@on_each_runner
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_state_carries_over(program, options, lower, run):
    # A few roundings to float16's 11 bits.
    assert_follows_eager(run, lower(program, **options), program, 5e-3 if "force_fp16" in options else 1e-5)


@on_each_runner
@pytest.mark.parametrize("seed", range(25))
def test_reads_and_writes_in_any_order(seed, lower, run):
    def program(do, x):
        rng = random.Random(seed)
        states, values = [do.state(INITIAL), do.state(CALLS[3][0])], [x]
        for _ in range(14):
            operand, other = rng.choices([*states, *values[-3:]], k=2)
            if rng.random() < 0.2:
                do.store(rng.choice(states), operand)
            elif rng.random() < 0.15:
                do.store_from(states[0], operand, rng.randrange(3))
            else:
                step = rng.choice([do.halve, do.tanh, do.linear, do.convolve, None])
                values.append(step(operand) if step else do.add(operand, other))
        return do.add(values[-1], do.add(values[len(values) // 2], states[0]))

    assert_follows_eager(run, lower(program), program)


def test_state_has_memory_of_its_own_and_is_recognised_in_the_file(lower):
    (graph,) = vulkan_graphs(lower(delay_line))
    states = {value for call in graph.calls for value in call.writes() if isinstance(value, State)}
    assert [state.memory for state in states] == [None, None]


def test_state_that_nothing_reads_goes_with_its_writes(lower):
    def program(do, x):
        do.store(do.state(INITIAL), do.tanh(x))
        return do.builder.call(VIEW, x, None)

    assert gpu_calls(*vulkan_graphs(lower(program))) == [VIEW]


def test_run_payload_starts_afresh_each_time(lower):
    file = parse_pte(lower(returned_as_it_ends))
    payload, weights = file.program.backend_delegate_data[0].data, named_blobs(file.named_data)
    for (x,) in CALLS:
        assert_close(run_payload(payload, weights, [x]), INITIAL + x)
