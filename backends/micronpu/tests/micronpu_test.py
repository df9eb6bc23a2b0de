"""Calibrated models on ExecuTorch's runtime, with the C++ delegate, against the reference and eager."""

import math
from ctypes import sizeof
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import ptekit
from ptekit.backends import micronpu
from ptekit.backends.micronpu import BACKEND, MicroNpuPartitioner
from ptekit.backends.micronpu.instructions import Header, Instruction, Opcode, read_payload
from ptekit.exir_ext.compilers import host_compiler, run
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.exir_ext.wheel import executorch_file
from ptekit.frontend.export.quantizing import record_quantized
from ptekit.tests.support.executorch_reader import parse_pte
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.real_runtime import RealRuntime

FOLDER = Path(micronpu.__file__).parent
IMAGE = (2, 4, 11, 9)


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(32, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu())


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("micronpu") / "libmicronpu.so"
    headers = executorch_file("include")
    includes = (FOLDER.parents[1], headers, headers / "executorch/runtime/core/portable_type/c10")
    flags = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    flags += [f"-I{folder}" for folder in includes]
    sources = BACKEND.native_parts().sources
    run(host_compiler(), *flags, *sources, executorch_file("lib/libexecutorch.so"), "-o", path)
    return path


@pytest.fixture(scope="module")
def runtime(library):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTEKIT_MICRONPU_RUNTIME", str(library))
        yield RealRuntime(BACKEND.find_runtime)


def samples(*shapes):
    return [tuple(randn(*shape, seed=10 * seed + n) for n, shape in enumerate(shapes)) for seed in range(4)]


def calibrated(model, calls, **options):
    """Returns the export, and the quantized program as it was before any backend saw it."""
    programs = []

    def keep(methods, _):
        programs.append(methods["forward"].module(check_guards=False))

    options = {"activations": "int8", **options}
    with record_quantized.listening(keep):
        lowered = ptekit.lower(model, calls[0], "micronpu", options, quantize="int8", calibration=calls)
    return lowered, programs[0]


def run_both(runtime, lowered, calls):
    """Returns each call's outputs, once the C++ delegate has given the reference's bits."""
    reference = SimulatedMethod(lowered.buffer, {BACKEND.delegate_id: BACKEND.run_payload})
    results = runtime(lowered.buffer, calls)
    torch.testing.assert_close(results, [reference(*inputs) for inputs in calls], rtol=0, atol=0)
    return results


def assert_near(actual, expected, steps):
    """A step is what one int8 level is worth, over the range of all the expected values and zero."""
    actual, expected = torch.stack(actual), torch.stack(expected)
    step = (expected.max().clamp(min=0) - expected.min().clamp(max=0)) / 255
    assert (actual - expected).abs().max() <= steps * step


def payloads(lowered):
    return [entry.data for entry in parse_pte(lowered.buffer).program.backend_delegate_data]


def reasons(lowered):
    return " | ".join(operator.reason for operator in lowered.report.cpu_operators)


@pytest.fixture(scope="module")
def cnn():
    model, calls = seeded(SmallCnn()), samples((1, 3, 16, 16))
    return model, calls, calibrated(model, calls)[0]


def test_a_small_cnn_runs_whole_in_integers(runtime, cnn):
    model, calls, lowered = cnn
    assert (len(lowered.report.partitions), lowered.report.cpu_operators) == (1, [])
    header, instructions = read_payload(*payloads(lowered))
    names = [Opcode(instruction.opcode).name.lower() for instruction in instructions]
    assert " ".join(names) == "load convolve max_pool convolve convolve add sum_pool convolve store"
    # Its peak is the first convolution's input and result.
    assert header.scratch_bytes == (3 + 8) * 16 * 16
    results = run_both(runtime, lowered, calls)
    assert_near([outputs[0] for outputs in results], [model(*inputs) for inputs in calls], steps=5)


def test_inputs_beyond_the_calibrated_range_saturate_alike(runtime, cnn):
    x = randn(1, 3, 16, 16) * 50
    x.view(-1)[:4] = torch.tensor([math.nan, math.inf, -math.inf, 3e38])
    assert run_both(runtime, cnn[2], [(x,)])[0][0].isfinite().all()


def test_verify_and_inspect_need_nothing_more(cnn, tmp_path):
    model, calls, lowered = cnn
    (path,) = lowered.save(tmp_path / "cnn.pte")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PTEKIT_MICRONPU_RUNTIME", raising=False)
        assert ptekit.verify(path, model, calls[0], calibration=calls).passed
    assert ptekit.inspect(path).method().delegates[0].facts.working_bytes == (3 + 8) * 16 * 16


def dead_channel():
    conv = seeded(nn.Conv2d(4, 3, 1))
    with torch.no_grad():
        conv.weight[0] = 0
        conv.weight[1] *= 1e-12
    return conv


ONE_CALL = {
    "strided groups": seeded(nn.Conv2d(4, 6, (3, 2), (2, 3), (2, 0), (1, 2), groups=2)),
    "depthwise": seeded(nn.Conv2d(4, 8, 3, groups=4, bias=False)),
    "same padding": seeded(nn.Conv2d(4, 3, (4, 3), padding="same", dilation=(1, 2))),
    "dead channels": dead_channel(),
    "linear": seeded(nn.Linear(9, 5)),
    "matmul": Function(lambda m, x: x @ m.weight, weight=randn(9, 5)),
    "max pool": nn.MaxPool2d((3, 2), (3, 2), (1, 0), dilation=(2, 1), ceil_mode=True),
    "average pool": nn.AvgPool2d(3, (2, 1), 1),
    "mean": Function(lambda x: x.mean((-1, 2))),
    "relu": nn.ReLU(),
    "clamp": Function(lambda x: x.clamp(0.5, 2)),
    "twice": Function(lambda x: x + x),
    "add": Function(torch.add),
}


@pytest.mark.parametrize("name", ONE_CALL)
def test_a_kernel_is_within_a_step_of_the_quantized_model(runtime, name):
    calls = samples(IMAGE, IMAGE) if name == "add" else samples(IMAGE)
    lowered, quantized = calibrated(ONE_CALL[name].eval(), calls)
    assert lowered.report.cpu_operators == []
    actual = [outputs[0] for outputs in run_both(runtime, lowered, calls)]
    expected = [quantized(*inputs) for inputs in calls]
    assert_near(actual, expected, steps=1.5)
    # Only a value that lies almost between two steps may be rounded the other way.
    assert (torch.stack(actual) != torch.stack(expected)).float().mean() < 0.02


def test_grids_reach_across_a_call_on_the_cpu(runtime):
    def skip(m, x):
        x = m.first(x)
        return x + m.second(x.sin()), x

    model = seeded(Function(skip, first=nn.Conv2d(4, 4, 1), second=nn.Conv2d(4, 4, 3, padding=1)))
    calls = samples(IMAGE)
    lowered, quantized = calibrated(model, calls)
    assert (len(lowered.report.partitions), reasons(lowered)) == (
        2,
        "the micronpu backend has no kernel for it",
    )
    for position, actual in enumerate(zip(*runtime(lowered.buffer, calls), strict=True)):
        assert_near(actual, [quantized(*inputs)[position] for inputs in calls], steps=2.5)


def test_a_quantized_program_goes_through_the_standard_flow(runtime, cnn):
    model, calls, lowered = cnn
    program = export(calibrated(model, calls)[1], *calls[0])
    standard = to_edge_transform_and_lower(program, partitioner=[MicroNpuPartitioner()]).to_executorch()
    torch.testing.assert_close(
        run_both(runtime, standard, calls), runtime(lowered.buffer, calls), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("layers", "scratch_bytes", "reason"),
    [
        ([nn.Linear(16, 16), nn.Linear(16, 200), nn.Linear(200, 16)], 128, "it needs 224 bytes"),
        ([nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 16)], 64, "alive across it"),
    ],
    ids=["by its verdict", "by its partition"],
)
def test_a_layer_that_the_standard_flow_refuses_takes_no_other_with_it(
    runtime, layers, scratch_bytes, reason
):
    model = seeded(Function(lambda m, x: x + m.layers(x), layers=nn.Sequential(*layers)))
    calls = samples((1, 16))
    quantized = calibrated(model, calls)[1]
    partitioner = MicroNpuPartitioner(scratch_bytes=scratch_bytes)
    edge = to_edge_transform_and_lower(export(quantized, *calls[0]), partitioner=[partitioner])
    assert reason in reasons(partitioner)
    assert any("aten.linear.default" in each.operators for each in partitioner.report.partitions)
    actual = [outputs[0] for outputs in runtime(edge.to_executorch().buffer, calls)]
    assert_near(actual, [quantized(*inputs) for inputs in calls], steps=2.5)


def test_views_at_the_ends_of_a_model_are_taken_and_cost_no_instruction(runtime):
    model = seeded(nn.Sequential(nn.Flatten(2), nn.Flatten(), nn.Linear(12, 6), nn.ReLU(), nn.Flatten(0)))
    calls = samples((2, 3, 2, 2))
    lowered, _ = calibrated(model, calls)
    assert lowered.report.cpu_operators == []
    _, instructions = read_payload(*payloads(lowered))
    assert [each.opcode for each in instructions] == [Opcode.LOAD, Opcode.CONVOLVE, Opcode.STORE]
    actual = [outputs[0] for outputs in run_both(runtime, lowered, calls)]
    assert_near(actual, [model(*inputs) for inputs in calls], steps=5)


def test_equal_weights_are_stored_once():
    conv = seeded(nn.Conv2d(4, 4, 3, padding=1))
    lowered, _ = calibrated(nn.Sequential(conv, conv), samples(IMAGE))
    _, instructions = read_payload(*payloads(lowered))
    first, second = (each for each in instructions if each.opcode == Opcode.CONVOLVE)
    assert first.weight_key == second.weight_key and first.table_key != second.table_key


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}])
def test_a_model_that_is_not_calibrated_is_refused(cnn, settings):
    model, calls, _ = cnn
    with pytest.raises(ptekit.PtekitError, match="no calibrated int8 activations: export it with"):
        ptekit.lower(model, calls[0], "micronpu", require_full=True, **settings)


def test_a_calibrated_model_with_no_int8_call_is_not_told_to_calibrate():
    lowered, _ = calibrated(
        seeded(nn.Sequential(nn.Linear(4, 8))), samples((2, 4)), module_encodings="0:fp16"
    )
    assert "quantization left it in floats" in reasons(lowered) and "--calibrate" not in reasons(lowered)


def test_a_call_that_does_not_fit_stays_on_the_cpu(runtime, cnn):
    model, calls, _ = cnn
    lowered, _ = calibrated(model, calls, scratch_bytes=2800)
    assert "it needs 2,816 bytes, and the scratch memory has 2,800" in reasons(lowered)
    assert all(read_payload(payload)[0].scratch_bytes <= 2800 for payload in payloads(lowered))
    results = runtime(lowered.buffer, calls)
    assert_near([outputs[0] for outputs in results], [model(*inputs) for inputs in calls], steps=5)


def test_a_linear_layer_that_does_not_fit_says_so_first():
    lowered, _ = calibrated(seeded(nn.Linear(64, 8)), samples((2, 64)), scratch_bytes=128)
    with pytest.raises(ptekit.PtekitError, match="it needs 144 bytes, and the scratch memory has 128"):
        lowered.report.require_full()


def test_a_partition_that_does_not_fit_is_cut_at_its_peak(runtime):
    layers = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1))
    model, calls = seeded(Function(lambda m, x: x + m.layers(x), layers=layers)), samples((1, 4, 8, 8))
    lowered, quantized = calibrated(model, calls, scratch_bytes=1024, keep_small_partitions=True)
    assert "alive across it, it needs 1,280 bytes, and the scratch memory has 1,024" in reasons(lowered)
    assert {operator.module for operator in lowered.report.cpu_operators} == {"layers.1"}
    actual = [outputs[0] for outputs in runtime(lowered.buffer, calls)]
    assert_near(actual, [quantized(*inputs) for inputs in calls], steps=2.5)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.ConvTranspose2d(4, 2, 2), "it is transposed"),
        (Function(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)), "the same divisor"),
        (Function(lambda x: F.conv2d(x, x)), "not a layer's weight"),
        (Function(lambda x: x.mean(1)), "the last two axes"),
        (Function(lambda x: x + 1), "broadcasts"),
        (Function(lambda x: x.long().mean((2, 3), dtype=torch.float32)), "only quantized float32"),
    ],
)
def test_a_rule_gives_its_reason(model, reason):
    assert reason in reasons(calibrated(seeded(model), samples(IMAGE))[0])


def test_the_delegate_refuses_a_damaged_payload(runtime, cnn):
    _, calls, lowered = cnn
    damaged = bytearray(lowered.buffer)
    start = damaged.index(*payloads(lowered)) + sizeof(Header)
    Instruction.from_buffer(damaged, start).result.offset = 2**20
    with pytest.raises(ptekit.PtekitError, match="instruction 0 is invalid"):
        runtime(bytes(damaged), calls)
