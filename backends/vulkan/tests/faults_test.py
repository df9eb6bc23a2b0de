"""Faults planted in a good graph, which the validator and the interpreter must each catch."""

import pytest
import torch
from executorch.exir import to_edge
from torch import nn

from ptekit.backends.vulkan import VulkanBackend, backend
from ptekit.backends.vulkan.ir import Layout, Tensor, Weight
from ptekit.backends.vulkan.passes import PASSES, Pass
from ptekit.backends.vulkan.payload.deserialize import deserialize
from ptekit.backends.vulkan.payload.serialize import serialize
from ptekit.backends.vulkan.reference import run_payload
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.validate import InvalidGraph, validate
from ptekit.exir_ext.errors import PtekitError
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.executorch_reader import named_blobs
from ptekit.tests.support.flows import through_each_flow
from ptekit.tests.support.models import Function, export, randn, seeded

X = randn(1, 3, 8, 8)
MODEL = seeded(
    Function(
        lambda m, x: m.linear((m.conv((x * x + 1).rsqrt()).sigmoid().cos() + x) * 2),
        conv=nn.Conv2d(3, 3, 3, padding=1, groups=3),
        linear=nn.Linear(8, 5),
    )
)


@pytest.fixture(scope="module")
def compiled():
    return VulkanBackend.preprocess(to_edge(export(MODEL, X)).exported_program(), [])


@pytest.fixture
def graph(compiled):
    return deserialize(compiled.processed_bytes, named_blobs(compiled.data_store_output))


def call(graph, name):
    return [call for call in graph.calls if name in call.name][-1]


def interpret(graph):
    assert_close(run_payload(*serialize(graph), [X]), MODEL(X))


def overwrite_live_tensor(graph):
    call(graph, "sigmoid").results[0].memory = graph.inputs[0].memory


def alias_input_and_output(graph):
    cos = call(graph, "cos")
    cos.results[0].memory = cos.args["x"].memory = 99


def share_a_weights_memory(graph):
    call(graph, "prepack").results[0].memory = graph.inputs[0].memory


def read_before_writing(graph):
    graph.calls.insert(0, graph.calls.pop(graph.calls.index(call(graph, "cos"))))


def leave_out_a_default(graph):
    call(graph, "aten.add").args.popitem()


def misname_an_operator(graph):
    call(graph, "cos").name = "aten.swiglu.default"


def misdeclare_a_shape(graph):
    call(graph, "cos").results[0].shape = (1, 3, 8, 9)


def leave_output_unwritten(graph):
    graph.calls.pop()


def mix_packings(graph):
    cos = call(graph, "cos")
    cos.results[0].layout = Layout.WIDTH if cos.args["x"].layout is Layout.CHANNELS else Layout.CHANNELS


def convolve_into_a_buffer(graph):
    call(graph, "convolution").results[0].layout = Layout.BUFFER


def put_rank_5_in_a_texture(graph):
    graph.inputs.append(Tensor((2, 2, 2, 2, 2), Layout.WIDTH))


def pad_a_large_depthwise_kernel(graph):
    conv = call(graph, "convolution")
    conv.args |= {"weight": Weight.of(torch.ones(3, 1, 7, 7)), "padding": [3, 3]}


def skip_the_prepack(graph):
    call(graph, "aten.mul").args["right"] = call(graph, "prepack").args["weight"]


def convolve_infinite_padding(graph):
    rsqrt, conv = call(graph, "rsqrt"), call(graph, "convolution")
    between = graph.calls[graph.calls.index(rsqrt) + 1 : graph.calls.index(conv)]
    graph.calls = [call for call in graph.calls if call not in between]
    conv.args["x"] = rsqrt.results[0]
    for earlier in graph.calls[: graph.calls.index(conv)]:
        for value in (*earlier.reads(), *earlier.results):
            value.layout = Layout.CHANNELS


CHANGE_THE_NUMBERS = {
    overwrite_live_tensor: "two tensors are alive",
    alias_input_and_output: "two tensors are alive",
    share_a_weights_memory: "must not share memory",
    read_before_writing: "nothing has written",
    leave_out_a_default: "takes 3 arguments, not 2",
    misname_an_operator: "not known to have",
    misdeclare_a_shape: "declared as",
    leave_output_unwritten: "unwritten",
}
# The interpreter has no textures, so these are the validator's alone.
BREAK_THE_CONTRACT = {
    mix_packings: "cannot read",
    convolve_into_a_buffer: "cannot read",
    put_rank_5_in_a_texture: "does not fit a texture",
    pad_a_large_depthwise_kernel: "padded edges",
    skip_the_prepack: "without being prepacked",
    convolve_infinite_padding: "padding may hold an infinity",
}


def test_the_graph_is_good_to_begin_with(graph, compiled):
    validate(graph, Target())
    interpret(graph)
    assert serialize(graph)[0] == compiled.processed_bytes


@pytest.mark.parametrize(("plant", "message"), (CHANGE_THE_NUMBERS | BREAK_THE_CONTRACT).items())
def test_the_validator_catches(graph, plant, message):
    plant(graph)
    with pytest.raises(InvalidGraph, match=message):
        validate(graph, Target())


@pytest.mark.parametrize("plant", CHANGE_THE_NUMBERS)
def test_the_interpreter_catches(graph, plant):
    plant(graph)
    with pytest.raises((AssertionError, PtekitError), match=r"not close|failed|declared as"):
        interpret(graph)


@through_each_flow
def test_every_export_is_validated(flow, monkeypatch):
    planting = Pass("planted", lambda graph, _: alias_input_and_output(graph))
    monkeypatch.setattr(backend, "PASSES", (*PASSES, planting))
    with pytest.raises(InvalidGraph):
        flow(export(MODEL, X))
