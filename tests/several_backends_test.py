"""Programs that are split among several backends, including partitioners that are not ptekit's."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ptekit
from ptekit.backends.vulkan import VulkanPartitioner
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import needs_vulkan_runtime, on_each_runner, real_runtime

X = randn(1, 3, 8, 8)
MODEL = seeded(nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.ELU(), Function(torch.atan), nn.Linear(6, 2)))


@pytest.fixture(scope="module")
def vulkan_then_xnnpack():
    return ptekit.lower(
        MODEL,
        (X,),
        backend=[
            VulkanPartitioner(exact_gelu=True, operator_blocklist=["aten.elu.default"]),
            XnnpackPartitioner(),
        ],
    )


def test_xnnpack_takes_what_vulkan_leaves(vulkan_then_xnnpack):
    report = vulkan_then_xnnpack.report
    assert [partition.backend for partition in report.partitions] == ["vulkan", "vulkan", "XnnpackBackend"]
    assert report.partitions[-1].operators == {"aten.elu.default": 1}
    (refused,) = report.cpu_operators
    assert (refused.operator, refused.reason) == (
        "aten.atan.default",
        "the Vulkan backend has no lowering for it",
    )


@needs_vulkan_runtime
def test_vulkan_and_xnnpack_run_in_one_program(vulkan_then_xnnpack):
    assert_matches_eager(real_runtime, vulkan_then_xnnpack.buffer, MODEL, [X])


def test_xnnpack_reads_a_channels_last_input_in_the_right_order():
    # With equal sizes, a mistaken order would give wrong numbers and no error.
    x = randn(1, 3, 3, 3).contiguous(memory_format=torch.channels_last)
    model = seeded(nn.Conv2d(3, 3, 3, padding=1))
    assert_matches_eager(real_runtime, ptekit.lower(model, (x,), "xnnpack").buffer, model, [x])


def test_xnnpack_takes_no_quantized_layer_that_vulkan_would():
    layers = nn.Conv1d(4, 8, 4, padding="same"), nn.ConvTranspose1d(8, 8, 2), nn.Linear(33, 32)
    model = seeded(Function(lambda m, x: m.net(x) @ m.w, net=nn.Sequential(*layers), w=randn(32, 16)))
    alone, beside = (
        ptekit.explain(model, (randn(1, 4, 32),), backends, quantize="int8")
        for backends in (["vulkan"], ["vulkan", "xnnpack"])
    )
    assert (beside.partitions, beside.notes, beside.cpu_operators) == (alone.partitions, alone.notes, [])


def test_a_partitioner_from_elsewhere_may_come_first():
    model = Function(lambda m, x: m.net(x) + m.steps.add_(1), net=MODEL[:1], steps=torch.full((1,), 5.0))
    lowered = ptekit.lower(model, (X,), backend=[XnnpackPartitioner(), "demo"])
    assert {partition.backend for partition in lowered.report.partitions} == {"XnnpackBackend"}
    assert_matches_eager(real_runtime, lowered.buffer, model, [X], [X])


@on_each_runner
def test_each_named_backend_gets_its_own_options_and_gives_its_own_reason(run):
    options = {"exact_gelu": True, "target_device": "cpu"}
    lowered = ptekit.lower(MODEL, (X,), backend=["demo", "vulkan"], options=options)
    assert lowered.report.approximations == []
    assert lowered.report.cpu_operators[0].reason == (
        "demo: the demo backend has only add, mm and sin; vulkan: the Vulkan backend has no lowering for it"
    )
    assert_matches_eager(run, lowered.buffer, MODEL, [X])


@pytest.mark.parametrize("others", [[], [XnnpackPartitioner()]], ids=["alone", "with a foreign partitioner"])
def test_state_that_methods_no_longer_share_is_refused(others):
    steps = torch.zeros(3)
    methods = {
        "count": export(Function(lambda m, x: x + m.steps.add_(1), steps=steps), randn(3)),
        "read": export(Function(lambda m, x: x * m.steps, steps=steps), randn(3)),
    }
    with pytest.raises(ptekit.PtekitError, match="count and read share steps"):
        ptekit.lower(methods, backend=["vulkan", *others])


@pytest.mark.parametrize("others", [[], [XnnpackPartitioner()]], ids=["alone", "with a foreign partitioner"])
def test_reading_the_storage_of_a_view_is_refused(others):
    with pytest.raises(ptekit.PtekitError, match="reads the storage of a view"):
        ptekit.lower(Function(lambda x: x.T.as_strided((2, 2), (1, 2))), (randn(3, 4),), ["vulkan", *others])


def attend_from(x, position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start <= 3)
    return F.scaled_dot_product_attention(x, x, x).narrow(2, start, 2).softmax(-1)


ATTENDING = randn(1, 2, 5, 16), torch.tensor(1)


@pytest.mark.parametrize("backend", ["vulkan", "cuda"])
def test_a_number_read_from_a_tensor_leaves_other_calls_undecomposed(backend):
    report = ptekit.explain(Function(attend_from), ATTENDING, backend)
    assert report.obstacle is None
    assert any("aten.scaled_dot_product_attention.default" in each.operators for each in report.partitions)


@on_each_runner
def test_a_number_read_from_a_tensor_gives_eagers_answers(run):
    model, (x, _) = Function(attend_from), ATTENDING
    calls = [[x, torch.tensor(start)] for start in (0, 3)]
    assert_matches_eager(run, ptekit.lower(model, ATTENDING).buffer, model, *calls)
