"""The cost-guided rewrites: where each applies, where it holds back, and that the answers stay the same."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.vulkan.backend import TRANSFORMS
from ptekit.backends.vulkan.ir.text import GraphText
from ptekit.backends.vulkan.ops.lowering import lower_program
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes import COST_GUIDED_PASSES, PASSES
from ptekit.backends.vulkan.reference import Interpreter
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.traffic import call_cost
from ptekit.backends.vulkan.validate import validate
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

IMAGE, ROWS = randn(1, 16, 40, 40), randn(1, 600, 32)


def conv(inputs, outputs, size=1, **settings):
    return nn.Conv2d(inputs, outputs, size, **settings)


def shuffled(*parts):
    x = torch.cat(parts, 1)
    return x.view(1, 2, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


def shuffle_blocks(m, x):
    x = shuffled(m.a(x), m.b(x).relu())
    kept, changed = x.chunk(2, 1)
    return m.last(F.max_pool2d(m.by_channel(shuffled(kept, m.c(changed))), 2).sigmoid())


def attention(m, x, mask=None):
    query, key, value = m.qkv(x).view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(query / 8, key, value, mask)
    return x + m.out(attended.transpose(1, 2).flatten(2))


def attending(function, **more):
    return Function(function, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32), **more)


def with_norm(layer):
    return nn.Sequential(nn.BatchNorm2d(16), layer)


# Each case is a model, its inputs, and how often the lowered graph calls some kernels.
CASES = {
    "a channel shuffle": (
        Function(
            shuffle_blocks,
            a=conv(16, 10),
            b=conv(16, 10, 3, padding=1),
            c=conv(10, 10),
            by_channel=conv(20, 20, 3, groups=20),
            last=conv(20, 4),
        ),
        [IMAGE],
        {"permute_copy": 0, "slice_copy": 0, "cat": 2},
    ),
    "a shuffle that is an output": (
        Function(lambda x: shuffled(x, x.sin())),
        [IMAGE],
        {"permute_copy": 1, "clone": 0},
    ),
    "windows of six axes": (
        Function(lambda x: x.view(1, 4, 4, 5, 8, 40).permute(0, 1, 3, 2, 4, 5).reshape(20, 32, 40).sin()),
        [IMAGE],
        {"permute_copy": 1, "clone": 0},
    ),
    "permutes around arithmetic": (
        Function(
            lambda m, x: (x.permute(0, 2, 3, 1) * m.scale).tanh().permute(0, 3, 1, 2) + x, scale=randn(16)
        ),
        [IMAGE],
        {"permute_copy": 0},
    ),
    "views around a layer": (
        Function(lambda m, x: x + m.a(x.view(600, 32)).relu().view(1, 600, 32), a=nn.Linear(32, 32)),
        [ROWS],
        {"view_copy": 0},
    ),
    "slices of a projection": (
        Function(lambda m, x: torch.mul(*m.a(x).chunk(2, -1)), a=nn.Linear(32, 48)),
        [ROWS],
        {"slice_copy": 0, "linear": 2},
    ),
    "slices of a tied projection": (
        Function(lambda m, x: (torch.mul(*m.a(x).chunk(2, -1)), m.a(x.sin())), a=nn.Linear(32, 48)),
        [ROWS],
        {"slice_copy": 2, "linear": 2},
    ),
    "overlapping slices": (
        Function(lambda m, x: (y := m.a(x))[:, 1:] - y[:, :-1], a=nn.Linear(512, 512)),
        [randn(1, 64, 512)],
        {"slice_copy": 2, "linear": 1},
    ),
    "attention": (attending(attention), [ROWS], {"sdpa": 2, "permute_copy": 0, "slice_copy": 0}),
    "attention with a mask": (
        attending(attention),
        [ROWS, randn(1, 600) > 0],
        {"sdpa": 2, "permute_copy": 0},
    ),
    "attention with a bias per head": (
        attending(lambda m, x: attention(m, x, m.bias), bias=randn(1, 2, 1, 600)),
        [ROWS],
        {"sdpa": 2, "permute_copy": 0},
    ),
    "attention that is too short": (attending(attention), [ROWS[:, :8]], {"sdpa": 1}),
    "siblings side by side": (
        Function(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=conv(16, 6), b=conv(16, 5, bias=False)),
        [IMAGE],
        {"convolution": 1, "cat": 0},
    ),
    "siblings that are summed": (
        Function(
            lambda m, x: (m.a(x) + m.b(x)).relu(),
            a=conv(16, 8, 3, padding=1, stride=2),
            b=conv(16, 8, stride=2),
        ),
        [IMAGE],
        {"conv_with_clamp": 1, "convolution": 0, "add": 0},
    ),
    "windows that are not centred": (
        Function(
            lambda m, x: m.a(x) + m.b(x), a=conv(16, 8, 3, padding=2, dilation=2), b=conv(16, 8, 5, padding=2)
        ),
        [IMAGE],
        {"convolution": 2},
    ),
    "a small layer on a concatenation": (
        Function(lambda m, x: m.a(torch.cat([x, x.sin()], 1)).relu(), a=conv(32, 2, 3, padding=1)),
        [IMAGE],
        {"cat": 0, "convolution": 2},
    ),
    "a norm before a layer": (with_norm(conv(16, 8, 3)), [IMAGE], {"mul": 0, "add": 0}),
    "a norm before a depthwise layer": (with_norm(conv(16, 16, 3, groups=16)), [IMAGE], {"mul": 0, "add": 0}),
    "a norm before padding": (with_norm(conv(16, 8, 3, padding=1)), [IMAGE], {"add": 1}),
    "a shift that would cancel": (
        Function(lambda m, x: m.a(x - 1e4), a=conv(16, 8)),
        [IMAGE + 1e4],
        {"sub": 1},
    ),
}


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_calls_and_answers(name, run):
    model, inputs, counts = CASES[name]
    buffer = ptekit.lower(seeded(model), tuple(inputs), require_full=True).buffer
    (graph,) = vulkan_graphs(buffer)
    made = Counter(call.split(".")[1] for call in gpu_calls(graph))
    assert {kernel: made[kernel] for kernel in counts} == counts
    assert_matches_eager(run, buffer, model, inputs, tolerance=3e-5)


@on_each_runner
def test_only_the_row_before_a_head_is_computed(run):
    model = seeded(
        attending(
            lambda m, x: m.head(m.norm(attention(m, x))[:, -1]), norm=nn.LayerNorm(32), head=nn.Linear(32, 5)
        )
    )
    buffer = ptekit.lower(model, (ROWS,)).buffer
    calls = {call.name.split(".")[1]: call for call in vulkan_graphs(buffer)[0].calls}
    assert calls["sdpa"].args["query"].shape == (1, 2, 1, 16)
    assert calls["native_layer_norm"].args["x"].shape[-2:] == (1, 32)
    assert_matches_eager(run, buffer, model, [ROWS])


def test_a_slice_of_state_is_taken_before_the_state_changes():
    def forward(m, x):
        early = m.total.sin()
        m.total.add_(x)
        return early[:, :7] + m.total[:, :7]

    model = Function(forward, total=ROWS.cos())
    interpreter = Interpreter(vulkan_graphs(ptekit.lower(model, (ROWS,)).buffer)[0])
    for _ in range(2):
        assert_close(interpreter([ROWS]), model(ROWS))


def random_moves(seed):
    """Returns a model of layers, arithmetic and all kinds of copies, whose steps share earlier results."""

    def forward(x):
        choose, values = random.Random(seed), [x]

        def weight(*shape):
            return torch.tensor([choose.uniform(-0.5, 0.5) for _ in range(torch.Size(shape).numel())]).view(
                shape
            )

        def like(x, axis=None):
            def outline(each):
                return [size for at, size in enumerate(each.shape) if at != axis], each.dim()

            return choose.choice([each for each in values if outline(each) == outline(x)])

        def part(x):
            start = choose.randrange(x.shape[axis := choose.randrange(x.dim())])
            return x[
                (slice(None),) * axis
                + (slice(start, start + choose.randint(1, 6), choose.choice([1, 1, 2])),)
            ]

        def viewed(x):
            axis = choose.randrange(x.dim())
            if x.shape[axis] % 2 == 0 and x.dim() < 6:
                return x.unflatten(axis, choose.choice([(2, -1), (-1, 2), (1, -1)]))
            return x.flatten(max(axis - 1, 0), axis) if x.dim() > 2 else x[None]

        def convolved(x):
            size, groups = choose.choice([1, 3]), choose.choice([1, 1, x.shape[1]])
            outputs = 4 if groups == 1 else groups
            return F.conv2d(
                x, weight(outputs, x.shape[1] // groups, size, size), weight(outputs), 1, size // 2, 1, groups
            )

        anywhere = [
            part,
            viewed,
            lambda x: x.permute(choose.sample(range(x.dim()), x.dim())),
            lambda x: torch.cat([x, like(x, axis := choose.randrange(x.dim()))], axis),
            lambda x: x + like(x),
            lambda x: (
                x * weight(*(choose.choice([1, size]) for size in x.shape[choose.randrange(x.dim()) :]))
            ),
            lambda x: x + weight(x.shape[-1]),
            lambda x: x.tanh(),
            lambda x: x - x.mean(choose.randrange(x.dim()), keepdim=True) / 2,
            lambda x: F.linear(x, weight(4, x.shape[-1]), weight(4)),
            lambda x: F.rms_norm(x, x.shape[-1:], weight(x.shape[-1]), 0.1),
        ]
        on_images = [
            convolved,
            convolved,
            lambda x: shuffled(x, like(x)),
            lambda x: x[:, x.shape[1] // 2 :],
            lambda x: F.avg_pool2d(x, 1),
        ]
        for _ in range(12):
            x = choose.choice(values[-2:])
            is_image = x.dim() == 4 and x.shape[0] == 1
            values.append(
                choose.choice(on_images if is_image and choose.random() < seed % 3 / 2.5 else anywhere)(x)
            )
        return values[-1].sin(), values[-2].cos()

    return Function(forward)


def check_cost_guided_passes(seed):
    """Returns the passes that changed the graph. With free dispatches, they change small graphs too."""
    model, x, target = random_moves(seed), randn(1, 4, 4, 6), Target(dispatch_cost=0)
    graph, changed = lower_program(apply_transforms(export(model, x), TRANSFORMS), VulkanOptions()), set()
    for each in (each for each in PASSES if each.is_wanted(VulkanOptions())):
        before = str(GraphText(graph)), sum(call_cost(call, target) for call in graph.calls)
        each.run(graph, target)
        if each in COST_GUIDED_PASSES and str(GraphText(graph)) != before[0]:
            changed.add(each.name)
            assert sum(call_cost(call, target) for call in graph.calls) < before[1], (seed, each.name)
    validate(graph, target)
    assert_close(Interpreter(graph)([x]), model(x), 1e-4)
    return changed


@pytest.mark.extended
def test_random_programs_get_cheaper_and_keep_their_answers():
    changed = set().union(*map(check_cost_guided_passes, range(40)))
    assert changed >= {"fold-channel-order", "merge-branches", "hoist-slices", "cancel-views"}
