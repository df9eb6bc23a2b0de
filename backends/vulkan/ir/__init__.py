"""The backend's IR: a typed graph of the runtime's own calls and values."""

from ptekit.backends.vulkan.ir.graph import Call, Graph, Operand, Value
from ptekit.backends.vulkan.ir.values import Joined, Layout, Shaped, State, SymInt, Tensor
from ptekit.backends.vulkan.ir.weights import Weight

__all__ = [
    "Call",
    "Graph",
    "Joined",
    "Layout",
    "Operand",
    "Shaped",
    "State",
    "SymInt",
    "Tensor",
    "Value",
    "Weight",
]
