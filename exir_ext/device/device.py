"""Devices, and the `target_device` compile spec that names one."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.schema import DeviceType

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import Options, option

TARGET_DEVICE_COMPILE_SPEC_KEY = "target_device"

# The file and the runtime hold an index in a signed byte.
_MAX_INDEX = 127


@dataclass(frozen=True)
class Device:
    """A kind of device, and the index of one device of that kind."""

    type: DeviceType
    index: int = 0

    @classmethod
    def parse(cls, value: "str | bytes | torch.device | Device") -> "Device":
        """Reads `cuda`, `cuda:1` or `cpu`, in any letter case and with stray spaces."""
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        name, colon, index = (part.strip() for part in text.partition(":"))
        if name.upper() not in DeviceType.__members__:
            valid = ", ".join(kind.name.lower() for kind in DeviceType)
            raise UsageError(f"target_device {text!r} has an unknown type. Valid: {valid}")
        kind = DeviceType[name.upper()]
        max_index = 0 if kind is DeviceType.CPU else _MAX_INDEX
        # Unlike `int`, `float` accepts any number of digits.
        if colon and not (index.isascii() and index.isdigit() and float(index) <= max_index):
            raise UsageError(f"target_device {text!r} needs an index from 0 to {max_index}")
        return cls(kind, int(float(index or 0)))

    @property
    def is_host(self) -> bool:
        return self.type is DeviceType.CPU

    def __str__(self) -> str:
        """Returns the canonical name, which ExecuTorch's own parser reads too."""
        return "cpu" if self.is_host else f"{self.type.name.lower()}:{self.index}"


HOST = Device(DeviceType.CPU)


def target_device(specs: Iterable[CompileSpec]) -> Device:
    """Returns the device that a delegate's compile specs name, or the host if they name none."""
    values = [bytes(spec.value) for spec in specs if spec.key == TARGET_DEVICE_COMPILE_SPEC_KEY]
    devices = {Device.parse(value): value.decode() for value in values}
    if len(devices) > 1:
        raise UsageError(f"the target_device specs disagree: {' and '.join(map(repr, devices.values()))}")
    return next(iter(devices), HOST)


@dataclass(frozen=True)
class DeviceOptions(Options):
    """The base of a backend's options if its delegates can read and write device memory."""

    target_device: Device | None = option(
        None,
        lambda value: None if value is None else Device.parse(value),
        "where its inputs and outputs live: cpu, cuda or cuda:N",
    )
