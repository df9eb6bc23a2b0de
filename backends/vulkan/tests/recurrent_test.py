"""LSTM, GRU and RNN layers, with dynamic lengths, quantized weights, and state in the delegate."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import ptekit
from ptekit.backends.vulkan.ir import Weight
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.flows import by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels, gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import loaded_on, on_each_runner

LENGTH = Dim("length", min=1, max=5)
BATCH = Dim("batch", min=1, max=3)


def lower_whole(model, inputs, dynamic=None, **settings):
    lowered = ptekit.lower(model, tuple(inputs), dynamic_shapes=dynamic, **settings)
    assert len(lowered.report.partitions) == 1
    assert not cpu_kernels(lowered.buffer)
    return lowered


def with_state(length, batch):
    return [randn(length, batch, 4), (randn(4, batch, 3), randn(4, batch, 6))]


# name: (the layer, its dynamic axes, the inputs of each call, of which the first is the example)
LAYERS = {
    "LSTM": (
        nn.LSTM(16, 32, batch_first=True),
        [{1: Dim("length", max=16)}],
        [[randn(1, length, 16)] for length in (10, 6, 16, 1)],
    ),
    "stacked LSTM in both directions, with projections, a given state and a dynamic batch": (
        nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3),
        [{0: LENGTH, 1: BATCH}, ({1: BATCH}, {1: BATCH})],
        [with_state(*sizes) for sizes in ((4, 2), (1, 1), (5, 3), (2, 1))],
    ),
    "stacked GRU in both directions": (
        nn.GRU(4, 6, 2, batch_first=True, bidirectional=True),
        [{1: LENGTH}],
        [[randn(2, length, 4)] for length in (3, 1, 5)],
    ),
    "RNN with no bias and no batch": (
        nn.RNN(4, 6, bias=False),
        [{0: LENGTH}],
        [[randn(length, 4)] for length in (3, 5, 1)],
    ),
    "long RNN of a fixed length": (
        nn.RNN(4, 3, nonlinearity="relu", bidirectional=True),
        None,
        [[randn(50, 2, 4)]],
    ),
}


@cache
def lowered_layer(name):
    layer, dynamic, calls = LAYERS[name]
    return lower_whole(seeded(layer), calls[0], dynamic).buffer


@on_each_runner
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_partition_and_right_at_each_length(name, run):
    layer, _, calls = LAYERS[name]
    flat_calls = [tree_leaves(inputs) for inputs in calls]
    for inputs, outputs in zip(calls, run(lowered_layer(name), flat_calls), strict=True):
        assert_close(outputs, layer(*inputs))


def test_the_input_is_projected_once_and_the_steps_share_one_upload_of_their_weight():
    (graph,) = vulkan_graphs(lowered_layer("LSTM"))
    assert gpu_calls(graph).count("aten.linear.default") == 1
    weights = [x for call in graph.calls for x in call.args.values() if isinstance(x, Weight)]
    assert [sorted(weight.shape)[-2:] for weight in weights].count([32, 128]) == 1


@on_each_runner
def test_cells_in_a_loop(run):
    def forward(m, x):
        state = None
        for step in x:
            state = m.lstm(m.rnn(m.gru(step, step[:, :3])), state)
        return state

    cells = {"gru": nn.GRUCell(4, 3), "rnn": nn.RNNCell(3, 5, bias=False), "lstm": nn.LSTMCell(5, 6)}
    model, x = seeded(Function(forward, **cells)), randn(3, 2, 4)
    assert_matches_eager(run, lower_whole(model, [x]).buffer, model, [x])


@on_each_runner
@pytest.mark.parametrize(("scheme", "tolerance"), [("int8", 0.02), ("int4", 0.2)])
def test_weights_are_quantized(scheme, tolerance, run):
    torch.manual_seed(0)
    layer = nn.GRU(32, 64).eval()
    lowered = lower_whole(layer, [randn(3, 1, 32)], [{0: LENGTH}], quantize=scheme)
    encodings = {weight.name: weight.encoding[:4] for weight in lowered.report.weights}
    assert encodings == {"weight_ih_l0": scheme, "weight_hh_l0": scheme}
    assert_matches_eager(
        run, lowered.buffer, layer, [randn(5, 1, 32)], [randn(1, 1, 32)], tolerance=tolerance
    )


@on_each_runner
def test_the_standard_flow_unrolls_too(run):
    layer, x = seeded(nn.GRU(4, 6)), randn(3, 2, 4)
    buffer, _ = by_transform_and_lower(export(layer, x))
    assert not cpu_kernels(buffer)
    assert_matches_eager(run, buffer, layer, [x])


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.encoder = layer

    def forward(self, x):
        return self.encoder(x)[0]


@on_each_runner
@pytest.mark.parametrize(
    ("layer", "dim", "extent"),
    [
        (nn.LSTM(4, 6, 2, proj_size=3), Dim("length", max=100_000), "up to 100,000 steps"),
        (nn.GRU(4, 6), Dim.AUTO, "a length with no upper bound"),
    ],
    ids=["LSTM", "GRU"],
)
def test_a_long_layer_is_refused_with_a_streaming_form_that_works(layer, dim, extent, run):
    layer = seeded(copy.deepcopy(layer))
    with pytest.raises(ptekit.PtekitError) as refusal:
        ptekit.lower(Tagger(layer).eval(), (randn(7, 2, 4),), dynamic_shapes=({0: dim},))
    advice, _, source = str(refusal.value).partition("\n\n")
    assert advice.startswith(f"the layer {type(layer).__name__} encoder (")
    assert f"return self.encoder(x)[0]) has {extent}" in advice

    scope = {"torch": torch}
    exec(source, scope)
    lowered = lower_whole(scope["Streaming"](layer).eval(), [randn(3, 2, 4)], [{0: LENGTH}])
    assert not lowered.report.transfers
    chunks = [randn(1 + call % 5, 2, 4, seed=call) for call in range(40)]
    outputs = run(lowered.buffer, [[chunk] for chunk in chunks])
    assert_close(torch.cat([output for (output,) in outputs]), layer(torch.cat(chunks))[0])


def test_a_packed_sequence_is_refused_by_name():
    model = Function(lambda m, x: m.gru(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[1], gru=nn.GRU(4, 6))
    with pytest.raises(ptekit.PtekitError, match=r"(?s)PackedSequence.*recurrent_test\.py:\d+"):
        ptekit.lower(model, (randn(3, 2, 4),))


@on_each_runner
def test_a_length_that_depends_on_data(run):
    model = seeded(Function(lambda m, x, keep: m.gru(x[keep]), gru=nn.GRU(4, 3, bidirectional=True)))
    calls = [(randn(3, 4), torch.tensor(keep).bool()) for keep in ([1, 0, 1], [0, 1, 0], [1, 1, 1])]
    buffer = ptekit.lower(model, calls[0]).buffer
    assert_matches_eager(run, buffer, model, *calls)
    with loaded_on(run, buffer) as call, pytest.raises(CallRejected):
        call(randn(3, 4), torch.zeros(3, dtype=torch.bool))
