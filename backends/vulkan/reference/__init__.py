"""Runs a Vulkan graph on the CPU. It shares ptekit's assumptions about the runtime."""

from ptekit.backends.vulkan.reference.interpreter import Interpreter, run_payload

__all__ = ["Interpreter", "run_payload"]
