"""The CUDA backend's options. Each is also a compile spec."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.backends.cuda.targets import TARGETS, Target, parse_targets
from ptekit.backends.cuda.tuning.tiles import TileNames
from ptekit.exir_ext.device import TARGET_DEVICE_COMPILE_SPEC_KEY, Device, DeviceOptions
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import boolean, option
from ptekit.exir_ext.tuning import Table

FIRST_GPU = Device.parse("cuda:0")


def other_gpu_problem(device: Device) -> str:
    """Explains why another GPU cannot work: the delegate ignores `target_device`, and always uses GPU 0."""
    return (
        f"ExecuTorch's CUDA runtime would put the inputs on {device}, but run the kernels on {FIRST_GPU}. "
        f"Export for {FIRST_GPU}, and start the app with CUDA_VISIBLE_DEVICES={device.index}"
    )


def _parse_gpu(value: Any) -> Device:
    device = Device.parse(value)
    if device.is_host:
        raise ValueError("expected cuda or cuda:0")
    if device != FIRST_GPU:
        raise ValueError(other_gpu_problem(device))
    return device


def _parse_mode(value: Any) -> str:
    if isinstance(value, bool):
        return "ON" if value else "OFF"
    mode = str(value).strip().upper()
    if mode not in ("ON", "OFF"):
        raise ValueError("expected ON or OFF")
    return mode


def _parse_file_stem(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,199}(?<!\.ptd)", value, re.ASCII):
        raise ValueError("expected a file name of ASCII letters, digits, '_', '-' and '.', without .ptd")
    return value


def _parse_method(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a method's name")
    return value


def _parse_tuning(value: Any) -> Table | None:
    return None if value is None else Table.parse(value, "cuda", TileNames())


@dataclass(frozen=True)
class CudaOptions(DeviceOptions):
    """The options of a CUDA export."""

    target_device: Device = option(FIRST_GPU, _parse_gpu, "cuda:0, the only GPU that the runtime uses")
    targets: tuple[Target, ...] = option(
        parse_targets("sm_80"), parse_targets, f"the GPUs to compile for, of {', '.join(map(str, TARGETS))}"
    )
    triton_kernel_mode: str = option(
        "ON", _parse_mode, "ON for the flash attention kernel, OFF for plain math"
    )
    tf32: bool = option(False, boolean, "round the operands of float32 matmuls to TF32, for speed")
    data_name: str = option(
        "aoti_cuda_blob", _parse_file_stem, "in the standard flow, the name of the .ptd file"
    )
    method_name: str = option(
        "", _parse_method, "the name in the runtime's options; by default, the method's own"
    )
    tuning: Table | None = option(None, _parse_tuning, "a table from `ptekit tune`, whose tiles to use")
    rings: bool = option(True, boolean, "keep a sliding window's KV cache as a ring, which cannot rewind")

    def __post_init__(self) -> None:
        if self.tf32:
            self.require_ampere("tf32")

    def require_ampere(self, feature: str) -> None:
        """Raises a UsageError if any target is too old for `feature`."""
        too_old = [target for target in self.targets if not target.is_ampere_or_later]
        if too_old:
            valid = ", ".join(str(target) for target in TARGETS if target.is_ampere_or_later)
            raise UsageError(f"{too_old[0]} cannot run {feature}. Valid targets: {valid}")

    def for_method(self, name: str) -> Self:
        tuning = self.tuning.for_method(name) if self.tuning else None
        return replace(self, method_name=self.method_name or name, tuning=tuning)

    def to_compile_specs(self) -> list[CompileSpec]:
        """Returns the specs, with the device even if it is the default, since its absence means the host."""
        others = [spec for spec in super().to_compile_specs() if spec.key != TARGET_DEVICE_COMPILE_SPEC_KEY]
        return [*others, CompileSpec(TARGET_DEVICE_COMPILE_SPEC_KEY, str(self.target_device).encode())]
