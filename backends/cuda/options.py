"""The CUDA backend's options. Each is also a compile spec."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.backends.cuda.targets import TARGETS, Target, parse_targets
from ptekit.backends.cuda.tiles import TileNames
from ptekit.exir_ext.device import TARGET_DEVICE_COMPILE_SPEC_KEY, Device, DeviceOptions
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import boolean, option
from ptekit.exir_ext.tuning import Table

FIRST_GPU = Device.parse("cuda:0")


def other_gpu_problem(device: Device) -> str:
    """The delegate never reads `target_device`, and labels its tensors and streams as device 0's."""
    return (
        f"ExecuTorch's CUDA runtime would put the inputs on {device}, but run the kernels on {FIRST_GPU}. "
        f"Export for {FIRST_GPU}, and start the app with CUDA_VISIBLE_DEVICES={device.index}"
    )


def _gpu(value: Any) -> Device:
    device = Device.parse(value)
    if device.is_host:
        raise ValueError("expected cuda or cuda:0")
    if device != FIRST_GPU:
        raise ValueError(other_gpu_problem(device))
    return device


def _mode(value: Any) -> str:
    mode = {True: "ON", False: "OFF"}[value] if isinstance(value, bool) else str(value).strip().upper()
    if mode not in ("ON", "OFF"):
        raise ValueError("expected ON or OFF")
    return mode


def _file_stem(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,199}(?<!\.ptd)", value, re.ASCII):
        raise ValueError("expected a file name of ASCII letters, digits, '_', '-' and '.', without .ptd")
    return value


def _method(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a method's name")
    return value


def _tuning(value: Any) -> Table | None:
    return None if value is None else Table.parse(value, "cuda", TileNames())


@dataclass(frozen=True)
class CudaOptions(DeviceOptions):
    target_device: Device = option(FIRST_GPU, _gpu, "cuda:0, the only GPU that the runtime uses")
    targets: tuple[Target, ...] = option(
        parse_targets("sm_80"), parse_targets, f"the GPUs to compile for, of {', '.join(map(str, TARGETS))}"
    )
    triton_kernel_mode: str = option("ON", _mode, "ON for the flash attention kernel, OFF for plain math")
    tf32: bool = option(False, boolean, "round the operands of float32 matrix products to TF32, for speed")
    data_name: str = option("aoti_cuda_blob", _file_stem, "in the standard flow, the name of the .ptd file")
    method_name: str = option("", _method, "the name in the runtime's options; by default, the method's own")
    tuning: Table | None = option(None, _tuning, "a table from `ptekit tune`, whose tiles to use")

    def __post_init__(self) -> None:
        if self.tf32:
            self.require_ampere("tf32")

    def require_ampere(self, feature: str) -> None:
        if old := [target for target in self.targets if not target.has_bfloat16]:
            valid = ", ".join(str(target) for target in TARGETS if target.has_bfloat16)
            raise UsageError(f"{old[0]} cannot run {feature}. Valid targets: {valid}")

    def for_method(self, name: str) -> Self:
        return replace(
            self, method_name=self.method_name or name, tuning=self.tuning and self.tuning.for_method(name)
        )

    def to_compile_specs(self) -> list[CompileSpec]:
        """The device is written even when it is the default, since no spec would mean the host."""
        others = [spec for spec in super().to_compile_specs() if spec.key != TARGET_DEVICE_COMPILE_SPEC_KEY]
        return [*others, CompileSpec(TARGET_DEVICE_COMPILE_SPEC_KEY, str(self.target_device).encode())]
