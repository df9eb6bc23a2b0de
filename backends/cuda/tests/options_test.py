"""Options, targets and devices."""

import copy
import subprocess

import pytest
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import nn

import ptekit
from ptekit.backends.cuda import CudaBackend, CudaPartitioner
from ptekit.backends.cuda.compiling.toolchain import cuda_includes
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.simulator import simulator
from ptekit.backends.cuda.targets import TARGETS, parse_targets
from ptekit.backends.cuda.tests.programs import by_standard_flow, check, kernels, libraries, lower, payloads
from ptekit.exir_ext.device import Device
from ptekit.exir_ext.program.runtime import RuntimeFailure
from ptekit.exir_ext.wheel import wheel_file
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.devices import Placement
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.real_runtime import RealRuntime

ADD, A, B = Function(lambda a, b: a + b), randn(3, 4), randn(3, 4, seed=1)
LINEAR, X = seeded(nn.Linear(40, 24)), randn(8, 40)


def specs_of(partitioner):
    return {spec.key: spec.value for spec in partitioner.delegation_spec.compile_specs}


def test_the_partitioner_adds_a_device_only_if_there_is_none():
    given = [CudaBackend.generate_method_name_compile_spec("encode")]
    before = copy.deepcopy(given)
    assert specs_of(CudaPartitioner(given)) == {"method_name": b"encode", "target_device": b"cuda:0"}
    assert given == before
    assert specs_of(CudaPartitioner([CompileSpec("target_device", b" CUDA")])) == {"target_device": b"cuda:0"}


def test_options_survive_as_compile_specs():
    options = CudaOptions.parse({"targets": [90, "sm_80", "8.6"], "tf32": True, "triton_kernel_mode": "off"})
    assert CudaOptions.from_compile_specs(options.to_compile_specs()) == options
    assert [target.sm for target in options.targets] == [80, 86, 90]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("targets", b"sm_70", "sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_103, sm_120"),
        ("targets", b"", "sm_75, sm_80"),
        ("triton_kernel_mode", b"auto", "ON or OFF"),
        ("data_name", b"../weights", "file name"),
        ("target_device", b"cpu", "cuda or cuda:0"),
        ("target_device", b"cuda:1", "inputs on cuda:1, but run the kernels on cuda:0.*VISIBLE_DEVICES=1"),
        ("platform", b"windows", "unknown option 'platform'.*Valid: .*data_name"),
    ],
)
def test_a_bad_spec_gets_the_valid_values(key, value, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        CudaPartitioner([CompileSpec(key, value)])


def test_turing_has_neither_bfloat16_nor_tf32():
    with pytest.raises(ptekit.PtekitError, match=r"sm_75 cannot run bfloat16\. Valid targets: sm_80, "):
        lower(ADD, A.bfloat16(), B.bfloat16(), targets="sm_75,sm_80")
    with pytest.raises(ptekit.PtekitError, match="sm_75 cannot run tf32"):
        lower(ADD, A, B, targets="sm_75", tf32=True)


def test_the_table_of_targets_is_nvidias(tmp_path):
    checks = "".join(
        f"static_assert(cuda::arch_traits<cuda::arch_id::{target}>().{trait} == {value});\n"
        for target in TARGETS
        for trait, value in (
            ("max_shared_memory_per_block_optin", target.shared_memory_per_block),
            ("max_threads_per_multiprocessor", target.threads_per_multiprocessor),
        )
    )
    (tmp_path / "check.cpp").write_text(f"#include <cuda/__device/arch_traits.h>\n{checks}")
    headers = wheel_file("nvidia-cuda-cccl", "nvidia/cu13/include/cccl")
    subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", f"-I{headers}", *cuda_includes(), tmp_path / "check.cpp"],
        check=True,
    )
    # sm_80's PTX may run on sm_86, and sm_90's code on sm_90 alone.
    assert [target.shared_memory_budget >> 10 for target in parse_targets([80, 90])] == [99, 227]


def test_tensors_are_tagged_with_the_device():
    gpu = "cuda:0"
    options = {"target_device": gpu}
    on_device = Placement(ptekit.lower(ADD, (A, B), "cuda", options, io="device").buffer)
    assert on_device.devices(range(len(on_device.plan.values))) == [gpu] * 3

    by_default = Placement(check(ADD, (A, B), **options).buffer)
    by_default.assert_sound()
    assert by_default.devices([*by_default.plan.inputs, *by_default.plan.outputs]) == ["cpu"] * 3
    assert by_default.copies == [("cpu", gpu), ("cpu", gpu), (gpu, "cpu")]


def test_a_file_for_another_gpu_fails_as_it_would_there(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        # Other exporters and earlier releases write such files.
        patch.setattr("ptekit.backends.cuda.options.FIRST_GPU", Device.parse("cuda:1"))
        (path,) = ptekit.lower(ADD, (A, B), "cuda", {"target_device": "cuda:1"}).save(tmp_path / "m.pte")
    (problem,) = ptekit.inspect(path).problems
    assert "inputs on cuda:1, but run the kernels on cuda:0" in problem
    with pytest.raises(ptekit.PtekitError, match="outside the device memory that it was given on its GPU"):
        cuda_simulator(path.read_bytes(), [(A, B)])


def cuobjdump(*arguments):
    program = wheel_file("triton", "triton/backends/nvidia/bin/cuobjdump")
    return subprocess.run([program, *arguments], capture_output=True, text=True).stdout


def images(library, folder):
    """Lists the images in a library's first fat binary, which cuobjdump finds only once it is cut out."""
    start = library.index(b"\x50\xed\x55\xba")
    (folder / "kernel.fatbin").write_bytes(library[start:])
    listing = cuobjdump("-lelf", "-lptx", folder / "kernel.fatbin")
    return [line.rpartition(".sm_")[2] for line in listing.splitlines()]


def test_a_file_for_two_targets_loads_as_either_and_as_later_gpus(tmp_path):
    lowered = lower(LINEAR, X, targets=["sm_80", "sm_90"])
    (payload,) = payloads(lowered)
    assert [(each.sm, each.ptx, each.is_fallback) for each in payload.variants] == [
        (80, 0, False),
        (90, 0, False),
        (80, 80, True),
    ]
    assert [images(library, tmp_path) for library in libraries(lowered)] == [
        ["80.cubin", "80.ptx"],
        ["90a.cubin"],
    ]
    images(libraries(lowered)[0], tmp_path)
    assert "ptxasOptions = --regAllocOptLevel=2" in cuobjdump("-ptx", tmp_path / "kernel.fatbin")
    for sm in (90, 120):
        assert_matches_eager(RealRuntime(lambda sm=sm: simulator(sm)), lowered, LINEAR, (X,))
    with pytest.raises(RuntimeFailure, match="sm75"):
        RealRuntime(lambda: simulator(75))(lowered, [(X,)])


def test_the_oldest_and_newest_targets_compile_matmuls_and_attention():
    model = Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x) @ x.mT)
    lowered = check(model, (randn(1, 2, 40, 32).half(),), targets="sm_75,sm_100,sm_120", tolerance=2e-3)
    (payload,) = payloads(lowered)
    # A GPU with no library of its own must not get the T4's, which uses no tensor cores.
    assert [(each.sm, each.ptx) for each in payload.variants] == [
        (75, 0),
        (80, 0),
        (100, 0),
        (120, 0),
        (80, 80),
    ]


def test_tf32_is_off_by_default_and_reported_when_on():
    model = seeded(nn.Sequential(nn.Conv2d(16, 16, 3), nn.Linear(6, 24)))
    for tf32 in (False, True):
        lowered = lower(model, randn(1, 16, 8, 8), tf32=tf32)
        flags = [
            f"ALLOW_TF32 : tl.constexpr = {tf32}" in each.source
            for each in kernels(lowered)
            if "tem" in each.name
        ]
        assert flags == [True, True]
        assert [item.operator for item in lowered.report.approximations] == [
            "aten.conv2d.default",
            "aten.linear.default",
        ] * tf32


def test_weights_are_stored_once_and_beside_the_program(tmp_path):
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
    second.weight = first.weight
    methods = {name: export(nn.Sequential(first, second), randn(2, 64)) for name in ("encode", "decode")}
    lowered = ptekit.lower(methods, backend="cuda")
    assert lowered.save(tmp_path / "m.pte") == [tmp_path / "m.pte", tmp_path / "m.ptd"]
    assert (tmp_path / "m.ptd").read_bytes().count(first.weight.detach().numpy().tobytes()) == 1
    assert len({weight.key for payload in payloads(lowered) for weight in payload.weights}) == 1
    assert lower(ADD, A, B).save(tmp_path / "add.pte") == [tmp_path / "add.pte"]

    program, _ = by_standard_flow(LINEAR, X, specs=[CudaBackend.generate_data_name_compile_spec("mine")])
    program.write_tensor_data_to_file(tmp_path)
    assert (tmp_path / "mine.ptd").exists()
