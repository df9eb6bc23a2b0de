"""The pipeline, one pass at a time, and how it uses the target and the kernels' records."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ptekit.backends.vulkan.backend import TRANSFORMS
from ptekit.backends.vulkan.ir import Layout, Tensor, Weight
from ptekit.backends.vulkan.ir.text import GraphText
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.needs import Assessment
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.lowering import lower_program
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes import COST_GUIDED_PASSES, PASSES
from ptekit.backends.vulkan.passes.split import require_splittable
from ptekit.backends.vulkan.reference import Interpreter
from ptekit.backends.vulkan.target import Feature, Target, needs_to_store
from ptekit.backends.vulkan.validate import InvalidGraph, validate
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.exir_ext.verdict import Refusal
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, export, randn, seeded

X = randn(1, 3, 4, 4)
SMALL = Target(texture_extents=(4, 4, 4), weight_texture_extent=12, features=frozenset([Feature.FLOAT16]))


def forward(m, x):
    early = [(x * scale).sin() for scale in range(2, 8)] + [(x > 0).float()]
    parts = m.wide((m.conv(sum(early[1:], early[0])) * 0.1).flatten(2)).split([8] * 3, 2)
    return F.scaled_dot_product_attention(*(part.view(1, 4, 2, 4).transpose(1, 2) for part in parts))


MODEL = seeded(Function(forward, conv=nn.Conv2d(3, 4, 3, padding=1), wide=nn.Linear(16, 24)))


def typed_graph():
    program = export(MODEL, X)
    return lower_program(apply_transforms(program, TRANSFORMS), VulkanOptions())


def compiled_for(target):
    graph = typed_graph()
    for each in PASSES:
        each.run(graph, target)
    return graph


def test_each_pass_changes_the_graph_and_keeps_its_answers():
    graph, tolerance = typed_graph(), 1e-5
    tested_elsewhere = {"tuned-variants", "target-variants", "matmul-workarounds"}
    tested_elsewhere |= {each.name for each in COST_GUIDED_PASSES}
    for each in (each for each in PASSES if each.name not in tested_elsewhere):
        before = str(GraphText(graph))
        each.run(graph, SMALL)
        # tests/tasks_test.py counts the calls that these two save in a decoder.
        is_for_decoders = each.name in ("fuse-projections", "fuse-kv-cache")
        assert (str(GraphText(graph)) == before) == is_for_decoders, each.name
        tolerance = 5e-3 if each.name == "precision" else tolerance
        assert_close(Interpreter(graph)([X]), MODEL(X), tolerance)
    validate(graph, SMALL)


def test_a_target_without_16_bit_floats_gets_none():
    graph = compiled_for(Target())
    assert torch.float16 not in {x.dtype for call in graph.calls for x in call.tensor_results}
    assert Assessment(graph).misfits(Target()) == []
    assert "needs 16-bit floats" in Assessment(compiled_for(SMALL)).misfits(Target())[0]


def test_the_validator_holds_a_graph_to_the_ranks_of_the_target():
    with pytest.raises(InvalidGraph, match="does not fit a texture"):
        validate(compiled_for(Target()), Target(texture_rank=3))


def test_a_shader_writes_what_a_row_of_work_groups_covers():
    needs = [needs_to_store(Tensor((size,)), Layout.BUFFER, is_written=True) for size in (128, 129)]
    assert [bool(Target(work_groups=2).excess(each)) for each in needs] == [False, True]


def test_two_targets_combine_into_what_both_can_do():
    one = Target("one", texture_extents=(8, 64, 8), features=frozenset([Feature.FLOAT16]))
    other = Target("other", texture_extents=(64, 8, 4), work_groups=100, features=frozenset(Feature))
    assert one & other == replace(one, name="one and other", texture_extents=(8, 8, 4), work_groups=100)


def test_a_kernel_is_refused_where_its_feature_is_lacking(monkeypatch):
    monkeypatch.setitem(KERNELS, LINEAR, replace(KERNELS[LINEAR], features=frozenset([Feature.BYTE_STORAGE])))
    with pytest.raises(Refusal, match="needs 8-bit storage"):
        require_splittable(lower_program(export(nn.Linear(4, 3), X), VulkanOptions()), Target())


def test_a_refusal_names_the_parameter():
    with pytest.raises(
        Refusal, match=r"argument indices of aten\.gather\.default must be a tensor of torch\.int32"
    ):
        Builder(VulkanOptions()).call("aten.gather.default", Tensor((2, 4)), 0, Tensor((2, 4)), False)


def test_a_kernels_cost_counts_its_multiplications():
    kernel = KERNELS[LINEAR]
    args = kernel.bind(Tensor((2, 5)), Weight((3, 5), torch.float32), None)
    assert kernel.cost(args, [Tensor((2, 3))], Target(dispatch_cost=1000)) == 1000 + 2 * 3 * 5
