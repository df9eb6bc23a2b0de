"""The reference interpreter, which runs a Vulkan graph on the CPU.

It shares ptekit's assumptions about the runtime, so it cannot show that one of them is wrong.
"""

from ptekit.backends.vulkan.reference.interpreter import Interpreter, run_payload

__all__ = ["Interpreter", "run_payload"]
