"""The kinds of call that have given eager's answers on the real runtime.

The interpreter shares the rules' assumptions, so it cannot show that one is wrong. `ledger.txt` can: only a
run of the tests on the real runtime writes it, and a test fails if it emits a call that is not there.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from ptekit.backends.vulkan.ir import Call, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.parameter import ParameterKind


def signature(call: Call) -> str:
    """Returns a valid call's line in the ledger.

    The line has the kernel, the dtypes and layouts, and the classes of shape that its shaders tell apart.
    """
    kernel = KERNELS[call.name]
    stored = (
        name
        for name, parameter in kernel.parameters.items()
        if parameter.is_operand or parameter.kind is ParameterKind.WEIGHT
    )
    arguments = [f"{name}: {_type_text(call.args[name])}" for name in stored if call.args[name] is not None]
    tensors = [x for _, x in kernel.operands(call.args)] + call.tensor_results
    classes = list(kernel.variant(**call.args))
    if any(x.rank > 4 for x in tensors):
        classes.append("rank above 4")
    result = f" -> {_type_text(call.results[0])}" if call.results else ""
    return "; ".join([f"{call.name}({', '.join(arguments)}){result}", *classes])


@cache
def tried_signatures() -> frozenset[str]:
    lines = files(__package__).joinpath("ledger.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def _type_text(value: Any) -> str:
    if isinstance(value, list):
        return " and ".join(sorted(set(map(_type_text, value))))
    if isinstance(value, SymInt):
        return "size"
    dtype = str(value.dtype).removeprefix("torch.")
    if isinstance(value, Weight):
        return dtype
    layout = value.layout.name.lower() if isinstance(value, Tensor) and value.layout else "unplaced"
    return f"{dtype} {layout} state" if isinstance(value, State) else f"{dtype} {layout}"
