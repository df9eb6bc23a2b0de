import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ptekit
from ptekit.backends.vulkan import VulkanPartitioner
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn, seeded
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
