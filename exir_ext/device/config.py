"""Adds ptekit's device placement to `to_executorch`, through the hooks of its configuration."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ptekit.exir_ext.errors import UsageError, unknown_name

if TYPE_CHECKING:
    from executorch.exir import ExecutorchBackendConfig

IO_CHOICES = ("host", "device")


def executorch_config(io: str = "host", **settings: Any) -> ExecutorchBackendConfig:
    """Returns a configuration for `to_executorch` that places tensors on devices.

    `io` says where methods' inputs and outputs live: "host" or "device". `settings` are further fields of the
    configuration.
    """
    from executorch.exir import ExecutorchBackendConfig

    from ptekit.exir_ext.device.hooks import PlaceThenBound, PlanPerDevice

    if io not in IO_CHOICES:
        raise unknown_name("io", io, IO_CHOICES)
    placement = {
        # ExecuTorch's device pass always runs. With this off, it only writes tags, which placement
        # overwrites.
        "enable_non_cpu_memory_planning": False,
        "sym_shape_eval_pass": PlaceThenBound(io),
        "memory_planning_pass": PlanPerDevice(io),
    }
    if conflicts := sorted(settings.keys() & {*placement, "propagate_device_config"}):
        raise UsageError(f"device placement decides {conflicts[0]}, so it cannot be set too")
    return ExecutorchBackendConfig(**placement, **settings)
