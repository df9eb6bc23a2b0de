"""Naming devices, what a file says that it needs of them, and the ways round their faults."""

import json

import pytest
from torch import nn

import ptekit
from ptekit.backends.vulkan import BACKEND, VulkanPartitioner
from ptekit.backends.vulkan.families import FAMILIES
from ptekit.backends.vulkan.ir import Layout
from ptekit.backends.vulkan.kernels.window import divides_exactly
from ptekit.backends.vulkan.ops import pooling
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature, Quirk
from ptekit.backends.vulkan.tests.splitting_test import ROOMY
from ptekit.exir_ext.errors import UsageError
from ptekit.tests.support import ledger
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import needs_vulkan_runtime, on_each_runner, real_runtime
from ptekit.tests.support.vulkan_drivers import installed_variants, misfits

LIMITS = {
    "maxImageDimension2D": 8192,
    "maxImageDimension3D": 4096,
    "maxStorageBufferRange": 2**28,
    "maxComputeWorkGroupCount": [2**31 - 1, 65535, 65535],
}
DEVICE = {
    "deviceName": "Mali-G715, <b>",
    "deviceType": "VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU",
    "limits": LIMITS,
}
FEATURES = {
    "VkPhysicalDeviceVulkan11Features": {"storageBuffer16BitAccess": True},
    "VkPhysicalDeviceVulkan12Features": {
        "shaderFloat16": True,
        "shaderInt8": True,
        "storageBuffer8BitAccess": False,
    },
}
PROFILE = {
    "capabilities": {"device": {"features": FEATURES, "properties": {"VkPhysicalDeviceProperties": DEVICE}}}
}
AUDIO, SOUND = seeded(nn.Conv1d(1, 2, 3)), randn(1, 1, 3000)


def target(**options):
    return VulkanOptions.parse(options).target


def test_the_default_fits_every_family_but_old_powervr():
    default = target()
    assert (default.texture_extents, default.weight_texture_extent) == ((2048, 2048, 2048), 16384)
    assert (default.buffer_bytes, Feature.BYTE_STORAGE in default.features) == (128 * 2**20, False)
    assert target(targets=" Mali,desktop, adreno6").quirks == default.quirks


def test_several_targets_give_what_all_have():
    both = target(targets=["adreno7", "powervr"])
    assert (both.weight_texture_extent, both.features) == (4096, frozenset())


def test_texture_limits_override_and_survive_compile_specs():
    options = VulkanOptions.parse({"targets": "mali", "texture_limits": "4096x4096x256"})
    assert VulkanOptions.from_compile_specs(options.to_compile_specs()).target.texture_extents == (
        4096,
        4096,
        256,
    )
    assert VulkanOptions.parse({"targets": ROOMY, "texture_limits": [2048] * 3}).texture_limits == (2048,) * 3
    assert VulkanPartitioner().options.to_compile_specs() == []


def test_an_unknown_target_lists_the_known():
    with pytest.raises(UsageError, match=", ".join(FAMILIES)):
        target(targets="adreno9")


def test_half_precision_needs_a_target_that_has_it():
    with pytest.raises(UsageError, match="16-bit floats, which powervr is not known to have"):
        target(targets="mali,powervr", force_fp16=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "report", [PROFILE, {"VkPhysicalDeviceProperties": DEVICE, **FEATURES}], ids=["new", "old"]
)
def test_a_report_from_vulkaninfo(report, encoding, tmp_path):
    (path := tmp_path / "my phone.JSON").write_text(json.dumps(report, indent=1), encoding, newline="\r\n")
    found = target(targets=path)
    assert (found.texture_extents, found.weight_texture_extent, found.buffer_bytes) == (
        (4096,) * 3,
        8192,
        2**28,
    )
    assert (found.features, found.quirks) == ({Feature.FLOAT16}, {Quirk.ALWAYS_IM2COL})
    assert str(tmp_path).encode() not in ptekit.lower(AUDIO, (SOUND,), options={"targets": str(path)}).buffer


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        ("VULKANINFO\n==========", "no report of `vulkaninfo --json`: Expecting value"),
        ("[]", "no report of `vulkaninfo --json`"),
        (json.dumps(PROFILE).replace("maxStorage", "other"), "has no 'maxStorageBufferRange'"),
        (json.dumps(PROFILE).replace("4096", "0"), "below Vulkan's least"),
    ],
)
def test_a_bad_report_names_its_fault(contents, cause, tmp_path):
    if contents:
        (tmp_path / "phone.json").write_text(contents)
    with pytest.raises(UsageError, match=cause):
        target(targets=tmp_path / "phone.json")


def saved(tmp_path, model, x, **options):
    return ptekit.lower(model, (x,), options=options).save(tmp_path / "model.pte")[0]


def test_the_report_and_inspect_say_what_it_needs(tmp_path):
    lowered = ptekit.lower(seeded(nn.Conv2d(4, 4100, 1)), (randn(1, 4, 2, 3),), options={"force_fp16": True})
    needs = lowered.report.needs
    assert (needs.largest_texture, needs.largest_2d_texture) == ([3, 2, 1025], 4100)
    assert (needs.largest_buffer_bytes, needs.features) == (4100 * 6 * 4, ["16-bit floats"])
    assert "fits            adreno6, adreno7, adreno8, mali, desktop" in str(lowered.report)
    found = ptekit.inspect(*lowered.save(tmp_path / "model.pte"))
    assert found.methods[0].delegates[0].facts.needs == needs
    assert "3D textures of 3x2x1025, 2D textures of 4100" in str(found)


@pytest.mark.parametrize(
    ("model", "shape", "name", "text"),
    [
        (AUDIO, SOUND.shape, "adreno7", "aten.convolution.default, needs a 3D texture of 2998x1x1"),
        (
            nn.Conv2d(256, 128, 9),
            (1, 256, 9, 9),
            "powervr",
            "needs a 2D texture of 5184, and the limit is 4096",
        ),
        (Function(lambda x: x.sin() > 0), (2, 2, 2, 2, 2), "mali", "aten.gt.Tensor, needs 8-bit storage"),
    ],
)
def test_a_misfit_names_the_call(model, shape, name, text, tmp_path):
    path = saved(tmp_path, model.eval(), randn(*shape), targets=f"{ROOMY}+BYTE_STORAGE")
    assert any(text in each for each in ptekit.inspect(path, target=name).misfits)
    assert ptekit.inspect(path, target=f"{ROOMY}+BYTE_STORAGE").misfits == []


@needs_vulkan_runtime
def test_verify_runs_as_a_target(tmp_path):
    result = ptekit.verify(saved(tmp_path, AUDIO, SOUND), AUDIO, (SOUND,), target="mali")
    assert result.passed and "told the limits of mali" in str(result)
    result = ptekit.verify(saved(tmp_path, AUDIO, SOUND, targets=ROOMY), AUDIO, (SOUND,), target="mali")
    assert "does not fit mali" in str(result.error)


def test_verify_as_a_target_needs_the_runtime(tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    with pytest.raises(UsageError, match="set PTEKIT_VULKAN_RUNTIME"):
        ptekit.verify(saved(tmp_path, AUDIO, SOUND), AUDIO, (SOUND,), target="mali")


def test_the_device_profile_layer_compiles(monkeypatch):
    monkeypatch.setenv("PTEKIT_VULKAN_RUNTIME", __file__)
    assert BACKEND.targets.runtime_as("mali").files["device_profile.so"].startswith(b"\x7fELF")


@needs_vulkan_runtime
@pytest.mark.parametrize(
    ("model", "x", "options", "failure"),
    [
        (AUDIO, SOUND, {"targets": ROOMY}, "a 3D texture of 3000 is beyond the target's 2048"),
        (Function(lambda x: x > 0), randn(2, 2, 2, 2, 2), {"targets": "adreno7"}, "8bit_storage"),
    ],
)
def test_the_device_profile_layer_enforces_its_limits(model, x, options, failure):
    with pytest.raises(ptekit.PtekitError, match=failure):
        installed_variants()["adreno6"](ptekit.lower(model, (x,), options=options), [[x]])


@needs_vulkan_runtime
@pytest.mark.real_vulkan
def test_a_max_pool_without_indices_is_right_but_invalid(monkeypatch):
    """Released files have this call, and so do those of ExecuTorch's exporter."""
    monkeypatch.setattr(pooling, "MAX_POOL", "aten.max_pool2d.default")
    model, x = nn.MaxPool2d(2), randn(1, 3, 6, 6)
    buffer = ptekit.lower(model, (x,)).buffer
    assert_matches_eager(real_runtime, buffer, model, [x])
    ledger.has_run(buffer)
    if "validation" in installed_variants():
        with pytest.raises(AssertionError, match="VUID-vkCmdDispatch-format-07753"):
            installed_variants()["validation"](buffer, [[x]])


def calls_of(buffer, name):
    return [call for call in vulkan_graphs(buffer)[0].calls if name in call.name]


def test_a_float32_matmul_avoids_cooperative_matrices():
    program, as_buffers = (
        export(seeded(nn.Linear(32, 64)), randn(64, 32)),
        {"storage_type_override": "buffer"},
    )
    for_phones, for_all = (
        ptekit.lower(program, options=as_buffers | more).buffer for more in ({"targets": "mali"}, {})
    )
    assert "round a float32 matmul to float16" in misfits(for_phones, "desktop")[0]
    assert calls_of(for_all, "linear")[0].results[0].layout is Layout.WIDTH


@on_each_runner
@pytest.mark.parametrize("stride", [7, (13, 2), (14, 15)])
def test_a_transposed_convolution_never_divides_inexactly(stride, run):
    model, x = seeded(nn.ConvTranspose2d(3, 2, (9, 16), stride, (2, 0), (3, 1))), randn(1, 3, 4, 3)
    buffer = ptekit.lower(export(model, x, dynamic=[{2: 6}]), require_full=True).buffer
    assert set(calls_of(buffer, "convolution")[0].args["stride"]) <= {2, 8, 16}
    assert_matches_eager(run, buffer, model, [x], [randn(1, 3, 6, 3)])


def test_which_strides_divide_inexactly():
    assert [stride for stride in range(1, 17) if not divides_exactly(stride)] == [7, 13, 14, 15]


@pytest.mark.parametrize(("targets", "is_said"), [(None, True), ("mali", True), ("adreno7", False)])
def test_malis_fp16_accumulation_is_reported(targets, is_said):
    options = {"force_fp16": True, "targets": targets}
    report = ptekit.explain(nn.Conv2d(4, 4, 3).eval(), (randn(1, 4, 5, 5),), options=options)
    assert any("on Mali" in each.description for each in report.approximations) == is_said


@on_each_runner
def test_adreno8_avoids_its_faulty_shapes(run):
    model, x = (
        seeded(nn.Sequential(nn.Conv2d(4, 176, 3), nn.Flatten(2), nn.Linear(30, 384))),
        randn(1, 4, 7, 8),
    )
    lowered = ptekit.lower(model, (x,), options={"targets": "adreno8"})
    assert [call.args["weight"].shape[0] for call in calls_of(lowered.buffer, "convolution")] == [100, 76]
    assert calls_of(lowered.buffer, "linear")[0].args["x"].shape == (11, 16, 30)
    assert ["untested on the device" in note.description for note in lowered.report.notes] == [True, True]
    assert_matches_eager(run, lowered.buffer, model, [x])
