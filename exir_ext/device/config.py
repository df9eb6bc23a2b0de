"""Puts our placement into `to_executorch`, through the hooks of its configuration."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ptekit.exir_ext.errors import UsageError, unknown_name

if TYPE_CHECKING:
    from executorch.exir import ExecutorchBackendConfig

IO_CHOICES = ("host", "device")


def executorch_config(io: str = "host", **settings: Any) -> ExecutorchBackendConfig:
    """For `to_executorch`. `io` is where methods' inputs and outputs live; `settings` are further fields."""
    from executorch.exir import ExecutorchBackendConfig

    from ptekit.exir_ext.device.hooks import PlaceThenBound, PlanPerDevice

    if io not in IO_CHOICES:
        raise unknown_name("io", io, IO_CHOICES)
    ours = {
        # ExecuTorch's device pass always runs. With this off, it only writes tags, which we overwrite.
        "enable_non_cpu_memory_planning": False,
        "sym_shape_eval_pass": PlaceThenBound(io),
        "memory_planning_pass": PlanPerDevice(io),
    }
    if taken := sorted(settings.keys() & {*ours, "propagate_device_config"}):
        raise UsageError(f"device placement decides {taken[0]}, so it cannot be set too")
    return ExecutorchBackendConfig(**ours, **settings)
