"""Runs a serialized Vulkan graph on the CPU. It shares ptekit's assumptions about the runtime."""

from ptekit.backends.vulkan.reference.interpreter import run_payload

__all__ = ["run_payload"]
