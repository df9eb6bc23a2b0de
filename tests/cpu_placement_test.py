"""What stays on the CPU: XNNPACK by name, tiny partitions, and operators that have no kernel there."""

import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import ptekit
from ptekit.backends.vulkan import VulkanPartitioner
from ptekit.frontend.cli import commands
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import needs_vulkan_runtime, on_each_runner, real_runtime

X = randn(1, 8, 32, 32)
NET = seeded(
    nn.Sequential(
        nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), Function(torch.atan), nn.Linear(28, 4)
    )
)


def test_xnnpack_alone_runs_on_the_wheels_runtime():
    model = seeded(
        nn.Sequential(nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(30, 5), nn.Softmax(-1))
    )
    lowered = ptekit.lower(export(model, X, dynamic=[{2: 40}]), backend="xnnpack")
    assert {partition.backend for partition in lowered.report.partitions} == {"xnnpack"}
    assert not {"aten::convolution", "aten::addmm"} & set(cpu_kernels(lowered.buffer))
    assert_matches_eager(real_runtime, lowered.buffer, model, [X], [randn(1, 8, 5, 32)])


def test_xnnpack_by_name_takes_what_vulkan_leaves_and_each_gives_its_reason():
    lowered = ptekit.lower(NET, (X,), backend=[VulkanPartitioner(nn_module_blocklist="2"), "xnnpack"])
    report = lowered.report
    assert [(each.backend, each.operators) for each in report.partitions[1:]] == [
        ("xnnpack", {"aten.convolution.default": 1}),
        ("xnnpack", {"aten.view.default": 2, "aten.addmm.default": 1}),
    ]
    assert [(each.operator, each.reason, each.module) for each in report.cpu_operators] == [
        (
            "aten.atan.default",
            "vulkan: the Vulkan backend has no lowering for it; "
            "xnnpack: XNNPACK has no operator for it, in this dtype and shape",
            "3",
        )
    ]
    assert report.warnings == []
    explained = ptekit.explain(NET, (X,), backend=[VulkanPartitioner(nn_module_blocklist="2"), "xnnpack"])
    assert (explained.partitions, explained.cpu_operators) == (report.partitions, report.cpu_operators)


@needs_vulkan_runtime
@pytest.mark.parametrize("order", [1, -1])
def test_vulkan_and_xnnpack_by_name_run_together(order):
    lowered = ptekit.lower(
        NET, (X,), backend=[VulkanPartitioner(nn_module_blocklist="2"), "xnnpack"][::order]
    )
    assert_matches_eager(real_runtime, lowered.buffer, NET, [X])


def test_xnnpacks_own_objection_is_the_reason():
    report = ptekit.explain(Function(lambda x: x.softmax(1)), (X,), backend="xnnpack")
    assert "last dim" in report.cpu_operators[0].reason


def test_xnnpack_is_suggested_for_heavy_work_alone():
    (advice,) = ptekit.explain(NET, (X,), options={"nn_module_blocklist": "2"}).warnings
    assert advice.startswith("15 million multiplications") and "--backend xnnpack" in advice
    assert ptekit.explain(NET, (X,), options={"nn_module_blocklist": "4"}).warnings == []


# The top scores are found on the CPU, so all after them is a partition of its own.
TOPK_ON_THE_CPU = {"operator_blocklist": "aten.topk.default"}


def detector():
    def forward(m, x):
        scores, places = m.net(x).flatten().topk(5)
        return scores.sigmoid(), places // 30

    return Function(forward, net=NET[:2]), (X,)


@on_each_runner
def test_a_tail_too_small_for_its_transfers_stays_on_the_cpu(run):
    model, inputs = detector()
    lowered = ptekit.lower(model, inputs, options=TOPK_ON_THE_CPU)
    assert len(lowered.report.partitions) == 1
    reasons = {each.operator: each.reason for each in lowered.report.cpu_operators}
    assert "too little work to pay for moving 120 bytes" in reasons["aten.sigmoid.default"]
    assert_matches_eager(run, lowered.buffer, model, inputs)


def test_require_full_keeps_small_partitions(tmp_path):
    with pytest.raises(ptekit.PtekitError, match=r"1 operator would stay on the CPU, first aten\.topk"):
        ptekit.lower(*detector(), options=TOPK_ON_THE_CPU, require_full=True)
    torch.export.save(export(detector()[0], X), tmp_path / "m.pt2")
    flags = ["--option", "operator_blocklist=aten.topk.default", "--require-full", "--json"]
    result = CliRunner().invoke(commands, ["explain", str(tmp_path / "m.pt2"), *flags])
    assert len(json.loads(result.stdout)["partitions"]) == 2


TIED = (randn(4, 9) * 2).round()
WITHOUT_KERNELS = {
    "sort": lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)),
    "median": lambda x: (x.median(), x.median(1)[0], x.kthvalue(2, 0)[0]),
    "histogram": lambda x: x.histc(4, -2, 2),
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([-1.0, 0, 2]), right=True),
}


@pytest.mark.parametrize("name", WITHOUT_KERNELS)
def test_an_operator_with_no_cpu_kernel_becomes_some_that_have_one(name):
    model = Function(WITHOUT_KERNELS[name])
    lowered = ptekit.lower(model, (TIED,), options={"operator_allowlist": []})
    assert_matches_eager(real_runtime, lowered.buffer, model, [TIED])
