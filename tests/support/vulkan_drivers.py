"""Runs the real Vulkan runtime under other drivers and limits, since each hides different faults."""

import atexit
import math
import os
import re
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from ptekit.backends.vulkan import BACKEND
from ptekit.backends.vulkan.kernels import int8
from ptekit.backends.vulkan.kernels.pointwise import GELU
from ptekit.backends.vulkan.payload.deserialize import deserialize
from ptekit.exir_ext.pte.files import PteFile
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.real_runtime import RealRuntime

SWIFTSHADER = Path(os.environ.get("PTEKIT_SWIFTSHADER", "/usr/lib/chromium/vk_swiftshader_icd.json"))
_LAYER_FOLDERS = [
    *os.environ.get("VK_LAYER_PATH", "").split(os.pathsep),
    "/usr/share/vulkan/explicit_layer.d",
]
# A whole classifier would take SwiftShader minutes.
_MAX_BYTES_FOR_SWIFTSHADER = 2**24


class DriverVariant(RealRuntime):
    """The real runtime under another driver or an emulated GPU, whose limits `target` describes."""

    def __init__(self, target, find_runtime):
        super().__init__(find_runtime)
        self.target = target

    def can_run(self, buffer):
        """Says whether a program fits the target. No variant enforces its limit on work groups."""
        return all("work groups" in text for text in misfits(buffer, self.target))


class SwiftShader(DriverVariant):
    def __init__(self):
        driver = {"VK_DRIVER_FILES": str(SWIFTSHADER)}
        limits = "SwiftShader@2048/16384/1073741824/65535"
        super().__init__(limits, lambda: replace(BACKEND.find_runtime(), environment=driver))

    def can_run(self, buffer):
        # SwiftShader's tanh overflows, like a Mali's, so the pinned runtime's GELU gives NaN on large inputs.
        has_gelu = any(call.name == GELU for call in _calls(buffer))
        return len(buffer) <= _MAX_BYTES_FOR_SWIFTSHADER and not has_gelu and super().can_run(buffer)


class Validating(DriverVariant):
    """The real runtime under Khronos's validation layer. A validation error fails the call."""

    def __init__(self):
        scratch = tempfile.TemporaryDirectory()
        atexit.register(scratch.cleanup)
        self._log = Path(scratch.name, "log")
        self._log_position = 0
        settings = {
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
            "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
            "VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT": "false",
            "VK_KHRONOS_VALIDATION_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG",
            "VK_KHRONOS_VALIDATION_LOG_FILENAME": str(self._log),
        }
        super().__init__("desktop", lambda: replace(BACKEND.find_runtime(), environment=settings))

    def methods(self, program, calls):
        outputs = super().methods(program, calls)
        log = self._log.read_text()
        if len(log) < self._log_position:
            # A new runtime process has truncated the log.
            self._log_position = 0
        fresh = log[self._log_position :]
        self._log_position = len(log)
        errors = set(re.findall(r"Validation Error: \[ (\S+) \]", fresh))
        if misfits(as_buffer(program), self.target):
            errors = {error for error in errors if "groupCount" not in error}
        assert not errors, fresh[:3000]
        return outputs


@cache
def installed_variants():
    """Returns the driver variants that this machine can run, by name."""
    variants = {
        name: DriverVariant(name, lambda name=name: BACKEND.targets.runtime_as(name))
        for name in ("adreno6", "mali")
    }
    if SWIFTSHADER.exists():
        variants["SwiftShader"] = SwiftShader()
    if any(Path(folder, "VkLayer_khronos_validation.json").exists() for folder in _LAYER_FOLDERS):
        variants["validation"] = Validating()
    return variants


def assert_all_agree(program, calls, outputs):
    """Asserts that every variant that can run the program gives `outputs`, which the caller checks."""
    buffer = as_buffer(program)
    for name, variant in installed_variants().items():
        if _payloads(buffer) and variant.can_run(buffer):
            try:
                assert_close(variant.methods(program, calls), outputs, _tolerance(name, buffer))
            except Exception as error:
                error.add_note(f"The driver variant was {name}.")
                raise


def _tolerance(variant_name, buffer):
    calls = _calls(buffer)
    scales = (call.args["scale"] for call in calls if call.name in int8.LAYERS)
    if any(math.log2(scale) % 1 for scale in scales):
        # Shaders round their sums differently, so a value on the edge between two steps may take either.
        return 2e-2
    has_fp16 = any(x.dtype == torch.float16 for call in calls for x in call.tensor_results)
    if variant_name == "mali" and has_fp16:
        # A Mali accumulates in float16, as the report says.
        return 2e-2
    has_trigonometry = any(call.name in ("aten.sin.default", "aten.cos.default") for call in calls)
    if variant_name == "SwiftShader" and has_trigonometry:
        # Vulkan lets a sine or a cosine be off by 2**-11, and SwiftShader's are nearly that far off.
        return 1e-3
    return 1e-4


def as_buffer(program):
    return program if isinstance(program, bytes) else program.buffer


def misfits(buffer, target):
    """Returns a description of each limit of the target that the program exceeds."""
    return [text for payload in _payloads(buffer) for text in BACKEND.targets.misfits(payload, target)]


def _calls(buffer):
    return [call for payload in _payloads(buffer) for call in deserialize(payload, None).calls]


def _payloads(buffer):
    file = PteFile(buffer)
    delegates = (delegate for plan in file.program.execution_plan for delegate in plan.delegates)
    return [file.payload(delegate) for delegate in delegates if delegate.id == BACKEND.delegate_id]
