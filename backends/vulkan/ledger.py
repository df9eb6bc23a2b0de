"""The kinds of call that have given eager's answers on the real runtime.

The interpreter shares the rules' assumptions, so it cannot show that one is wrong. `ledger.txt` can: only a
run of the tests on the real runtime writes it, and a test that emits a call which it lacks fails.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from ptekit.backends.vulkan.ir import Call, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.parameter import ParameterKind


def signature(call: Call) -> str:
    """A valid call's kernel, dtypes and layouts, and the classes of shape that its shaders tell apart."""
    kernel = KERNELS[call.name]
    stored = (
        name
        for name, each in kernel.parameters.items()
        if each.is_operand or each.kind is ParameterKind.WEIGHT
    )
    arguments = [f"{name}: {_form(call.args[name])}" for name in stored if call.args[name] is not None]
    tensors = [x for _, x in kernel.operands(call.args)] + call.tensor_results
    classes = [*kernel.variant(**call.args), *["rank above 4"] * any(x.rank > 4 for x in tensors)]
    result = f" -> {_form(call.results[0])}" if call.results else ""
    return "; ".join([f"{call.name}({', '.join(arguments)}){result}", *classes])


@cache
def tried_signatures() -> frozenset[str]:
    lines = files(__package__).joinpath("ledger.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def _form(value: Any) -> str:
    if isinstance(value, list):
        return " and ".join(sorted(set(map(_form, value))))
    if isinstance(value, SymInt):
        return "size"
    dtype = str(value.dtype).removeprefix("torch.")
    if isinstance(value, Weight):
        return dtype
    layout = value.layout.name.lower() if isinstance(value, Tensor) and value.layout else "unplaced"
    return f"{dtype} {layout}{' state' * isinstance(value, State)}"
