"""`ptekit.lower`, and saving its result."""

import errno
import os

import pytest
import torch
from executorch.exir import to_edge
from torch import nn

import ptekit
from ptekit.backends import cuda, vulkan
from ptekit.backends.vulkan import VulkanPartitioner
from ptekit.exir_ext.graph.fallbacks import fallback_decomposition
from ptekit.exir_ext.options import parse_for_each
from ptekit.exir_ext.partition import plan
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import on_each_runner, real_runtime, simulate

X = randn(2, 3)


@torch.library.custom_op("ptekit_test::mystery", mutates_args=[])
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


@on_each_runner
def test_methods_and_constant_methods(run):
    encode, decode = seeded(nn.Linear(3, 5)), nn.Tanh()
    methods = {"encode": export(encode, X), "decode": export(decode, X)}
    lowered = ptekit.lower(methods, constant_methods={"width": 5})
    assert [partition.method for partition in lowered.report.partitions] == ["encode", "decode"]
    assert_close(run(lowered.buffer, [[X]], "encode"), encode(X))
    assert_close(run(lowered.buffer, [[X]], "decode"), decode(X))
    assert run(lowered.buffer, [[]], "width") == [[5]]


@on_each_runner
def test_partitioners_apply_in_order(run):
    model = Function(lambda x: x.sin().cos().atan())
    lowered = ptekit.lower(model, (X,), backend=[VulkanPartitioner(operator_blocklist=["cos"]), "vulkan"])
    assert [list(partition.operators) for partition in lowered.report.partitions] == [
        ["aten.sin.default"],
        ["aten.cos.default"],
    ]
    assert [refused.operator for refused in lowered.report.cpu_operators] == ["aten.atan.default"]
    assert_matches_eager(run, lowered.buffer, model, [X])


@pytest.mark.parametrize("run", [simulate, real_runtime])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.long().abs().float().argmax(1),
        lambda x: torch.atan(x.double()).split([1, 2], 1),
        lambda x: (x[x > 0].atan(), 3),
    ],
)
def test_the_simulator_and_the_wheels_runtime_agree_on_the_cpu(function, run):
    model = Function(function)
    lowered = ptekit.lower(model, (X * 3,), options={"operator_allowlist": []})
    assert_matches_eager(run, lowered.buffer, model, [X * 3])


@pytest.mark.parametrize(
    ("function", "operator"),
    [(torch.special.airy_ai, "aten.special_airy_ai.default"), (mystery, "ptekit_test.mystery")],
)
def test_an_operator_without_a_kernel_fails_at_export(function, operator):
    with pytest.raises(ptekit.PtekitError, match=rf"no CPU kernel for them:\n  {operator}.*\.py:\d+"):
        ptekit.lower(Function(function), (X,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "metal"}, "unknown backend 'metal'. Valid: .*vulkan"),
        ({"backend": []}, "empty"),
        ({"backend": VulkanPartitioner}, "an instance of a partitioner"),
        ({"backend": VulkanPartitioner(), "options": {"exact_gelu": True}}, "pass them to the partitioner"),
        (
            {"options": {"exact_glue": True}},
            "Did you mean 'exact_gelu'. Valid: check_inputs, downcast_64_bit, ",
        ),
        ({"options": {"texture_limits": (1, 2)}}, "three positive integers"),
        ({"io": "gpu"}, "Valid: device, host"),
        ({"io": "device"}, "with vulkan every tensor between calls is on the host"),
        ({"backend": ["demo", "vulkan"], "options": {"fast": 1}}, "exact_gelu, .*target_device"),
        ({"example_inputs": None}, "needs example inputs"),
        ({"example_inputs": (randn(2, 4),)}, r"does not run on the inputs \(float32\[2, 4\]\)"),
        ({"model": nn.Sequential(nn.Dropout())}, "Dropout 0 is in training mode"),
        ({"model": nn.Linear(3, 3).state_dict(), "example_inputs": None}, "this is a state dict"),
        ({"model": export(nn.ReLU(), X)}, "has its inputs and shapes already"),
        (
            {"model": to_edge(export(nn.ReLU(), X)).exported_program(), "example_inputs": None},
            "an edge program",
        ),
        ({"dynamic_shapes": ({0: torch.export.Dim("n")},)}, "dimension 0 of input input has no upper bound"),
        (
            {"model": Function(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127))},
            r"no CPU kernel for them:\s+aten.fake_quantize",
        ),
        ({"constant_methods": {"forward": 1}}, "both a method and a constant method"),
        ({"model": Function(lambda x: x.t().as_strided((2,), (1,)))}, "reads the storage of a view"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.lower(**{"model": nn.Linear(3, 3), "example_inputs": (X,)} | arguments)


def test_save_is_all_or_nothing(tmp_path, monkeypatch):
    lowered, path = ptekit.lower(nn.ReLU(), (X,)), tmp_path / "modèle 1.pte"
    assert lowered.save(path) == [path]
    assert path.read_bytes() == lowered.buffer
    assert lowered.report.size_bytes == len(lowered.buffer)

    def disk_is_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(ptekit.PtekitError, match="No space left"):
        ptekit.lower(nn.Tanh(), (X,)).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == lowered.buffer


@on_each_runner
def test_a_recurrent_layer_decomposes_without_mkldnn(run):
    model, x = seeded(nn.LSTM(4, 3)), randn(3, 2, 4)
    assert_matches_eager(run, ptekit.lower(model, (x,)).buffer, model, [x])


@on_each_runner
def test_a_cpu_operator_may_mix_a_channels_last_input_with_a_delegates_result(run):
    model = Function(lambda x: torch.atan2(x * 2, x))
    x = randn(1, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    lowered = ptekit.lower(model, (x,), options={"operator_blocklist": "aten.atan2.default"})
    assert_matches_eager(run, lowered.buffer, model, [x])


def test_the_copy_of_a_channels_last_input_counts_as_a_cpu_operator():
    x = randn(1, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    lowered = ptekit.lower(Function(torch.relu), (x,))
    (copy,) = lowered.report.cpu_operators
    assert "channels-last" in copy.reason
    assert cpu_kernels(lowered.buffer) == ["dim_order_ops::_to_dim_order_copy"]


def test_each_backend_takes_the_targets_that_it_knows():
    def targets(value):
        shares = parse_for_each([cuda.BACKEND.options, vulkan.BACKEND.options], {"targets": value})
        return [[str(target) for target in share.targets] for share in shares]

    assert targets("sm_90") == [["sm_90"], []]
    assert targets("mali, sm_86,adreno7") == [["sm_86"], ["adreno7", "mali"]]
    with pytest.raises(ptekit.PtekitError, match=r"'sm_9'.*sm_120; or expected adreno6"):
        targets(["mali", "sm_9"])


def test_a_useless_decomposition_is_traced_once_for_identical_calls(monkeypatch):
    traced = []
    monkeypatch.setattr(
        plan, "fallback_decomposition", lambda node: traced.append(node) or fallback_decomposition(node)
    )
    model = Function(lambda x: x.atan().sin().atan().sin().atan()[:2].atan())
    report = ptekit.lower(model, (torch.randn(4, 8),), options={"keep_small_partitions": True}).report
    assert (len(traced), len(report.cpu_operators)) == (2, 4)


ROWS = {0: torch.export.Dim("rows", max=8)}


@pytest.mark.parametrize("shapes", [(ROWS,), {"other": ROWS}, ROWS, ((ROWS, ROWS),), 3])
def test_dynamic_shapes_that_do_not_fit_the_arguments_are_explained(shapes):
    with pytest.raises(ptekit.PtekitError, match="one entry for each argument of forward"):
        ptekit.lower(nn.Bilinear(2, 2, 2), (randn(4, 2), randn(4, 2)), dynamic_shapes=shapes)
