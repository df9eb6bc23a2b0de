"""What each of the runtime's operators computes, in PyTorch."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ptekit.exir_ext.graph.operators import aten, find_operator

# Where the runtime departs from the ATen operator of the same name, or ATen has none.
_OWN: dict[str, Callable[..., Any]] = {
    "et_vk.prepack.default": torch.clone,
    "et_vk.conv_with_clamp.default": lambda *args: aten.convolution(*args[:-2]).clamp(*args[-2:]),
    "aten.gelu.default": lambda x, _: aten.gelu(x, approximate="tanh"),
    "aten.view_copy.default": lambda x, sizes: x if sizes is None else x.reshape(sizes),
    "aten.div.Tensor_mode": lambda x, y, _: (x / y).floor(),
    "et_vk.sdpa.default": lambda q, k, v, bias, scale: (
        (q @ k.mT * scale + (0 if bias is None else bias)).softmax(-1) @ v
    ),
    "et_vk.rms_norm.default": lambda x, weight, eps: aten.rms_norm(x, weight.shape, weight, eps),
    # Storing the result converts it.
    "dim_order_ops._to_dim_order_copy.default": lambda x, *_: x,
    "sym_size.int": lambda x, axis: x.shape[axis],
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
}


def evaluate(name: str, args: list[Any]) -> list[Any]:
    """The results of a call. `args` is the whole schema in order, keyword-only arguments included."""
    if name in _OWN:
        return [_OWN[name](*args)]
    op = find_operator(name)
    if not isinstance(op, torch._ops.OpOverload):
        raise LookupError("there is no such operator")
    results = op(**{parameter.name: arg for parameter, arg in zip(op._schema.arguments, args, strict=True)})
    return list(results) if isinstance(results, tuple) else [results]
