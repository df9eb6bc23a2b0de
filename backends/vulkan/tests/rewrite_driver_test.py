"""The driver keeps a rule that checks nothing from doing harm, until the rule declares support."""

from collections import Counter, defaultdict

import pytest
import torch
from torch import nn

import ptekit
from ptekit.backends.vulkan.ir import Tensor, Weight
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, SLICE
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT8
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.lowering import lower_program
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.rewrites import registry
from ptekit.backends.vulkan.rewrites.driver import apply_rules
from ptekit.backends.vulkan.rewrites.registry import Stage, register, sweeps_of
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.backends.vulkan.target import Feature, Quirk, Target
from ptekit.exir_ext.decoder_operators import attend, write_rows
from ptekit.exir_ext.verdict import Refusal
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

NEGATE, SINE, ADD = "aten.neg.default", "aten.sin.default", "aten.add.Tensor"
TARGET = Target(features=frozenset([Feature.FLOAT16]))
SHAPE = (4, 8)


class FoldNegation(Rule):
    """Replaces `-layer(x)` with a layer whose weight is negated."""

    root_kernels = (NEGATE,)

    def pattern(self):
        self.layer = self.graph.sole_producer(self.root.args["x"], LINEAR, LINEAR_INT8)

    def rewrite(self, draft):
        weight = Weight.derive(torch.neg, self.layer.args["weight"])
        return {self.root.result: draft.like(self.layer, weight=weight)}


class BatchSines(Rule):
    """Replaces the graph's two sines with one sine of a concatenation, which costs more."""

    root_kernels = (SINE,)
    is_cost_guided = False

    def rewrite(self, draft):
        sines = self.graph.calls(SINE)
        if len(sines) != 2:
            raise Refusal("they are merged already")
        both = draft.call(SINE, draft.call(CAT, [sine.args["x"] for sine in sines], 0))
        rows = SHAPE[0]
        return {
            sine.result: draft.call(SLICE, both, 0, index * rows, (index + 1) * rows, 1)
            for index, sine in enumerate(sines)
        }


def with_settings(rule, **settings):
    return type(rule.__name__, (rule,), settings)


def changes(rule, graph, target=TARGET):
    before = list(graph.calls)
    apply_rules([[rule]], graph, target)
    return graph.calls != before


def new_builder():
    builder = Builder(VulkanOptions(), TARGET)
    builder.add_input(x := Tensor(SHAPE))
    return builder, x


def weight(dtype=torch.float32):
    return Weight.of(torch.ones(8, 8, dtype=dtype), "weight")


def finished(builder, *outputs):
    builder.graph.outputs = list(outputs)
    return builder.graph


def plain_layer():
    builder, x = new_builder()
    builder.debug_handles = (1,)
    result = builder.call(LINEAR, x, weight(), None)
    builder.debug_handles = (2,)
    return finished(builder, builder.call(NEGATE, result))


def tied_layer():
    builder, x = new_builder()
    hidden = builder.call(LINEAR, x, weight(), None)
    return finished(builder, builder.call(NEGATE, builder.call(LINEAR, hidden, weight(), None)))


def fp16_layer():
    builder, x = new_builder()
    return finished(builder, builder.call(NEGATE, builder.call(LINEAR, x, weight(torch.float16), None)))


def int8_layer():
    builder, x = new_builder()
    result = builder.call(LINEAR_INT8, x, weight(torch.int8), Weight.of(torch.ones(8)), None)
    return finished(builder, builder.call(NEGATE, result))


def dynamic_layer():
    model = Function(lambda m, x: -m.layer(x), layer=nn.Linear(8, 8, bias=False))
    return lower_program(export(model, randn(*SHAPE), dynamic=[{0: 9}]), VulkanOptions())


def layer_on_state(is_written_between=False):
    builder, x = new_builder()
    state = builder.add_state(Weight.of(torch.zeros(SHAPE)))
    result = builder.call(LINEAR, state, weight(), None)
    if is_written_between:
        builder.store(state, x)
    return finished(builder, builder.call(NEGATE, result))


def two_sines(is_written_between=False):
    """The second sine's operand reads state. Merging the sines moves that read up to the first one's user."""
    builder, x = new_builder()
    state = builder.add_state(Weight.of(torch.zeros(SHAPE)))
    first = builder.call(NEGATE, builder.call(SINE, x))
    if is_written_between:
        builder.store(state, x)
    return finished(builder, first, builder.call(SINE, builder.call(ADD, state, x, 1)))


def test_a_plain_graph_is_rewritten_and_keeps_its_debug_handles():
    graph = plain_layer()
    assert changes(FoldNegation, graph)
    (call,) = graph.calls
    assert call.debug_handles == (1, 2)
    assert graph.outputs == call.results
    assert call.args["weight"].read().unique().tolist() == [-1]


@pytest.mark.parametrize(
    ("build", "support"),
    [
        (tied_layer, Support.TIED_WEIGHTS),
        (fp16_layer, Support.QUANTIZED_WEIGHTS),
        (int8_layer, Support.QUANTIZED_WEIGHTS),
        (dynamic_layer, Support.DYNAMIC_SIZES),
        (layer_on_state, Support.STATE),
    ],
)
def test_a_special_case_needs_its_own_support(build, support):
    assert not changes(FoldNegation, build())
    assert not changes(with_settings(FoldNegation, supports=~support), build())
    assert changes(with_settings(FoldNegation, supports=support), build())


def test_no_support_lets_a_read_of_state_move_across_a_write():
    rule = with_settings(FoldNegation, supports=~Support.NOTHING)
    assert not changes(rule, layer_on_state(is_written_between=True))


def test_no_operand_is_computed_ahead_of_a_write_to_state():
    assert changes(BatchSines, two_sines())
    assert not changes(BatchSines, two_sines(is_written_between=True))


def test_a_change_must_lower_the_cost_by_default():
    assert not changes(with_settings(BatchSines, is_cost_guided=True), two_sines())


def test_new_calls_must_fit_the_target_by_default():
    small = Target(texture_extents=(8, 4, 1), buffer_bytes=128)
    assert not changes(BatchSines, two_sines(), small)
    assert changes(with_settings(BatchSines, supports=Support.OVERSIZED_CALLS), two_sines(), small)


def test_layers_keep_their_shapes_where_only_some_are_reliable():
    class DoubleTheRows(Rule):
        root_kernels = (LINEAR,)
        is_cost_guided = False

        def rewrite(self, draft):
            doubled = draft.like(self.root, x=draft.call(CAT, [self.root.args["x"]] * 2, 0))
            return {self.root.result: draft.call(SLICE, doubled, 0, 0, SHAPE[0], 1)}

    assert changes(DoubleTheRows, plain_layer())
    assert not changes(DoubleTheRows, plain_layer(), Target(quirks=frozenset(Quirk)))


def test_a_required_rewrite_that_is_refused_is_an_error():
    with pytest.raises(ptekit.PtekitError, match="a tied weight would be stored twice"):
        changes(with_settings(FoldNegation, is_required=True), tied_layer())


def test_the_order_of_rules_does_not_depend_on_the_order_of_imports(monkeypatch):
    late, second, first = (with_settings(Rule, __module__=name) for name in "acb")
    for registrations in ([(late, 2), (second, 1), (first, 1)], [(first, 1), (second, 1), (late, 2)]):
        monkeypatch.setattr(registry, "_SWEEPS", defaultdict(dict))
        for rule, order in registrations:
            register(Stage.CANCEL_VIEWS, order=order)(rule)
        assert sweeps_of(Stage.CANCEL_VIEWS) == [[first, second], [late]]


def test_every_stage_has_a_rule():
    assert all(map(sweeps_of, Stage))


@on_each_runner
@pytest.mark.parametrize("is_tied", [False, True])
def test_projections_are_fused_unless_a_weight_is_tied(is_tied, run):
    def forward(m, x, position):
        query, key, value = (layer(x).view(1, -1, 2, 8) for layer in (m.query, m.key, m.value))
        keys = write_rows(m.keys, key, position)
        values = write_rows(m.values, value, position)
        m.keys.copy_(keys)
        m.values.copy_(values)
        attended = attend(query, keys, values, position, x.shape[1], True, 8**-0.5, 0, 0.0, None)
        return m.out(attended.flatten(2))

    layers = {
        name: seeded(nn.Linear(16, 16), seed) for seed, name in enumerate(["query", "key", "value", "out"])
    }
    if is_tied:
        layers["out"].weight = layers["key"].weight
    model = Function(forward, keys=torch.zeros(1, 12, 2, 8), values=torch.zeros(1, 12, 2, 8), **layers)
    inputs = (randn(1, 3, 16), torch.tensor([0]))
    buffer = ptekit.lower(export(model, *inputs, dynamic=[{1: 4}, None]), require_full=True).buffer

    assert Counter(gpu_calls(*vulkan_graphs(buffer)))[LINEAR] == (4 if is_tied else 2)
    assert buffer.count(model.key.weight.detach().numpy().tobytes()) == 1
    assert_matches_eager(run, buffer, model, inputs)
