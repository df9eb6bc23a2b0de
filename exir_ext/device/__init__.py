"""Decides in which device's memory each tensor of a program lives, and inserts the copies between them."""

from ptekit.exir_ext.device.config import executorch_config
from ptekit.exir_ext.device.device import TARGET_DEVICE_COMPILE_SPEC_KEY, Device, DeviceOptions, target_device
from ptekit.exir_ext.device.transfers import Transfer, list_transfers

__all__ = [
    "TARGET_DEVICE_COMPILE_SPEC_KEY",
    "Device",
    "DeviceOptions",
    "Transfer",
    "executorch_config",
    "list_transfers",
    "target_device",
]
