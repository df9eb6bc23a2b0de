"""Moves a float32 graph to float16, apart from the stretches that would overflow there."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.graph import Call, Constant, Extents, Graph, Layout, Operand, Tensor, fits
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import ATTENTION
from ptekit.backends.vulkan.kernels.pointwise import CONVERT

_HALF = torch.finfo(torch.float16)
# Their results are no longer on the scale of their inputs, so float16 can take over again.
_RESCALING = ("conv", "linear", "mm.", "norm")
# A long sum can outgrow float16, and so can these. Comparing and rounding need every digit.
_NEEDS_FLOAT32 = ("aten.sum.", "aten.exp.", "aten.argm", "aten.div.Tensor_mode", CONVERT)


def use_half_precision(graph: Graph, limits: Extents) -> None:
    """Sums, squares, exponentials and large constants stay in float32, with what is computed from them."""
    wide: set[Operand] = set()
    dtypes = {}
    for call in graph.calls:
        data = _floats(call)
        rescales = any(part in call.name for part in _RESCALING)
        # A mask is added after the product, so its scale still matters.
        inherits = call.args[3] in wide if call.name == ATTENTION else not (rescales or wide.isdisjoint(data))
        is_wide = inherits or _needs_float32(call) or not _works_in_half(call, limits)
        dtypes[call] = torch.float32 if is_wide else torch.float16
        if is_wide:
            wide.update(result for result in call.results if isinstance(result, Tensor))

    # An input is converted as it is uploaded, unless something needs it whole.
    needed_whole = {x for call in graph.calls if dtypes[call] == torch.float32 for x in _floats(call)}
    for value in graph.inputs:
        if isinstance(value, Tensor) and value.dtype == torch.float32 and value not in needed_whole:
            value.dtype = torch.float16

    calls: list[Call] = []
    copies: dict[tuple[Operand, torch.dtype], Operand] = {}

    def converted(arg: Any, call: Call) -> Any:
        if isinstance(arg, list):
            return [converted(item, call) for item in arg]
        dtype = dtypes[call]
        if not isinstance(arg, Operand) or arg not in data or arg.dtype == dtype:
            return arg
        if (arg, dtype) not in copies:
            if isinstance(arg, Constant):
                copies[arg, dtype] = Constant(arg.data.to(dtype))
            else:
                copies[arg, dtype] = copy = Tensor(arg.shape, dtype=dtype)
                calls.append(Call(CONVERT, [arg, *[None] * 6], [copy], call.debug_handles))
        return copies[arg, dtype]

    for call in graph.calls:
        if data := _floats(call):
            call.args = converted(call.args, call)
            for result in call.results:
                if isinstance(result, Tensor) and result.dtype == torch.float32:
                    result.dtype = dtypes[call]
        calls.append(call)
    graph.calls = calls


def _floats(call: Call) -> list[Operand]:
    return [value for value in KERNELS[call.name].data(call.args) if value.dtype.is_floating_point]


def _needs_float32(call: Call) -> bool:
    data = _floats(call)
    is_square = call.name == "aten.mul.Tensor" and call.args[0] is call.args[1]
    compares = torch.bool in KERNELS[call.name].gives
    if not data or is_square or compares or call.name.startswith(_NEEDS_FLOAT32):
        return True
    magnitudes = [x.data.nan_to_num(0, 0, 0).abs().max() for x in data if isinstance(x, Constant)]
    # A mask's constant would become infinite, and an epsilon zero.
    return any(largest > _HALF.max or 0 < largest < _HALF.tiny for largest in magnitudes)


def _works_in_half(call: Call, limits: Extents) -> bool:
    """The kernel has a layout for it, and its tensors fit the buffers in which they would be converted."""
    args = [
        replace(arg, dtype=torch.float16) if isinstance(arg, Tensor) and arg in _floats(call) else arg
        for arg in call.args
    ]
    results = [result for result in call.results if isinstance(result, Tensor)]
    tensors = [x for x in (*_floats(call), *results) if isinstance(x, Tensor)]
    return all(fits(x, Layout.BUFFER, limits) for x in tensors) and bool(
        KERNELS[call.name].options(args, results, limits)
    )
