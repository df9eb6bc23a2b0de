"""What the payload looks like: its format, its layouts, its memory and its debug handles."""

import json
import subprocess
from importlib.resources import files

from torch import nn

import ptekit
from ptekit.backends.vulkan.payload import wire
from ptekit.tests.support.executorch_reader import named_blobs, parse_pte
from ptekit.tests.support.flows import by_lower, through_each_flow
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs

X = randn(1, 4, 8, 8)
BLOCK = seeded(nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Tanh(), nn.Linear(6, 5)))


def test_executorchs_own_schema_reads_the_payload(tmp_path):
    buffer, _ = by_lower(export(BLOCK, X))
    payload = parse_pte(buffer).program.backend_delegate_data[0].data
    _, _, start, size, data_start, _ = wire.HEADER.unpack_from(payload)
    assert (payload[:8], start, data_start % 16, data_start) == (b"\0\0\0\0VH00", 32, 0, len(payload))

    (tmp_path / "graph.bin").write_bytes(payload[start : start + size])
    wheel = files("executorch.exir").joinpath("..")
    flags = ["--json", "--strict-json", "--defaults-json", "-o", tmp_path]
    schema = wheel / "backends/vulkan/serialization/schema.fbs"
    subprocess.run([wheel / "data/bin/flatc", *flags, schema, "--", tmp_path / "graph.bin"], check=True)
    graph = json.loads((tmp_path / "graph.json").read_text().replace(": inf", ": Infinity"))

    x, weight, _, stride, *_ = (graph["values"][index] for index in graph["chain"][0]["args"])
    assert x["value"] == {
        "datatype": "FLOAT32",
        "dims": [1, 4, 8, 8],
        "constant_id": -1,
        "mem_obj_id": x["value"]["mem_obj_id"],
        "storage_type": "TEXTURE_3D",
        "memory_layout": "TENSOR_CHANNELS_PACKED",
        "staging_datatype": "UNSET",
    }
    assert stride == {"value_type": "IntList", "value": {"items": [1, 1]}}
    constant = graph["constants"][weight["value"]["constant_id"]]
    assert len(named_blobs(parse_pte(buffer).named_data)[constant["named_key"]]) == 8 * 4 * 3 * 3 * 4


@through_each_flow
def test_conv_norm_and_relu_are_one_call_and_layouts_change_once(flow):
    (graph,) = vulkan_graphs(flow(export(BLOCK, X))[0])
    names = gpu_calls(graph)
    assert names[0] == "et_vk.conv_with_clamp.default"
    assert "aten.linear.default" in names
    assert names.count("aten.clone.default") <= 1


def test_inputs_arrive_in_the_layout_that_a_later_call_needs():
    model = Function(lambda m, x, y: m.conv(x.sin() + y.cos()), conv=nn.Conv2d(4, 4, 1))
    (graph,) = vulkan_graphs(by_lower(export(model, X, X.clone()))[0])
    assert "aten.clone.default" not in gpu_calls(graph)


def test_a_chain_needs_two_allocations():
    def allocations(**options):
        (graph,) = vulkan_graphs(by_lower(export(nn.Sequential(*[nn.Sigmoid()] * 9), X), **options)[0])
        return {tensor.memory for call in graph.calls for tensor in (*call.reads(), *call.results)}

    assert allocations() == {0, 1}
    assert allocations(skip_memory_planning=True) == {None}


def test_equal_weights_are_stored_once_across_partitions_and_methods():
    model = Function(lambda m, x: m.linear(m.linear(x).atan()), linear=nn.Linear(256, 256, bias=False))
    lowered = ptekit.lower({"one": export(model, randn(1, 256)), "two": export(model, randn(2, 256))})
    assert len(lowered.report.partitions) == 4
    assert len(lowered.buffer) < 1.1 * 256 * 256 * 4


def test_each_call_maps_to_the_debug_handles_of_its_operators():
    lowered = ptekit.lower(Function(lambda m, x: m.block(x).atan(), block=BLOCK), (X,))
    (graph,) = vulkan_graphs(lowered.buffer)
    (delegate,) = lowered.delegate_map["forward"].values()
    handles = {call.name: delegate["delegate_map"][index] for index, call in enumerate(graph.calls)}
    assert handles["et_vk.conv_with_clamp.default"] == (1, 2, 3)
    assert (handles["aten.tanh.default"], handles["aten.linear.default"]) == ((4,), (5,))
    assert lowered.debug_handle_map["forward"][1] == 6
