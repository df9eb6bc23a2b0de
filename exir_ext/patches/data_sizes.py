"""Gets data-dependent sizes through tracing, and through ExecuTorch's passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    has_free_unbacked_symbols,
    rebind_unbacked,
)

from ptekit.exir_ext.patches.patch import Patch
from ptekit.exir_ext.torch_internals import ValueRanges

aten = torch.ops.aten

_NEW_SYMBOLS = "Each pass would give a data-dependent size a new symbol, which no delegate or branch knows."
EXECUTORCH_RUN_NODE = Patch(
    "executorch.exir.pass_base:_ExportPassBase.ExportInterpreter.run_node",
    reason=_NEW_SYMBOLS,
    reviewed="4825448c64e2",
)
TORCH_RUN_NODE = Patch(
    "torch._export.pass_base:_ExportPassBaseDeprecatedDoNotUse.ExportInterpreter.run_node",
    reason=_NEW_SYMBOLS,
    reviewed="4825448c64e2",
)
FAKE_KERNELS = Patch(
    "torch._subclasses.fake_impls:op_implementations_dict",
    reason="PyTorch can slice a data-dependent size, as in `kept[:100]`, but only as a view.",
    reviewed="35bca637ccd4",
)
_UNORDERED = "It cannot order the strides of a tensor with a size that may be 0, and assumes that it is not."
DIM_ORDER_OF_SPECS = Patch(
    "executorch.exir.tensor:dim_order_from_stride", reason=_UNORDERED, reviewed="ce9904972f9d"
)
DIM_ORDER_OF_VIEWS = Patch(
    "executorch.exir.passes.replace_view_copy_with_view_pass:dim_order_from_stride",
    reason=_UNORDERED,
    reviewed="ce9904972f9d",
)
DIM_ORDER_OF_COPIES = Patch(
    "executorch.exir.passes.memory_format_ops_pass:dim_order_from_stride",
    reason=_UNORDERED,
    reviewed="ce9904972f9d",
)
NMS = Patch(
    "torchvision.ops.boxes:nms",
    reason="Its operator is traced as keeping at least two boxes, and with no upper bound.",
    reviewed="58f8028b3c62",
)
BATCHED_NMS = Patch(
    "torchvision.ops.boxes:batched_nms",
    reason="It branches on the number of boxes, and loops over their classes. Neither can be traced.",
    reviewed="67559180e214",
)
MERGE_OF_BRANCHES = Patch(
    "torch._higher_order_ops.cond:_merge_output",
    reason="Where one branch's result has a dynamic size, it asserts that this is at least 2.",
    reviewed="778c77f412c5",
)
# Strides are ordered as they are where each symbol has this value.
_LARGE_SIZE = 2**20


@contextmanager
def data_sizes_kept() -> Iterator[None]:
    """Makes ExecuTorch's passes, within the block, keep the symbols of data-dependent sizes."""
    with ExitStack() as stack:
        for patch in (EXECUTORCH_RUN_NODE, TORCH_RUN_NODE):
            stack.enter_context(patch.applied(_rebinding(patch.original())))
        copies = {aten.slice_copy.Tensor: aten.slice.Tensor, aten.select_copy.int: aten.select.int}
        # PyTorch holds on to this dict itself, so it is changed in place.
        kernels = FAKE_KERNELS.original()
        for copy in copies.keys() - kernels.keys():
            kernels[copy] = partial(_copy_of_view, copies[copy])
            stack.callback(kernels.pop, copy)
        for patch in (DIM_ORDER_OF_SPECS, DIM_ORDER_OF_VIEWS, DIM_ORDER_OF_COPIES):
            stack.enter_context(patch.applied(_at_large_sizes(patch.original())))
        yield


@contextmanager
def branch_sizes_from_one() -> Iterator[None]:
    """Lets a size on which the branches of `torch.cond` differ be 1, wherever one of theirs is dynamic."""
    merge = MERGE_OF_BRANCHES.original()

    def merged(one: Any, other: Any, mode: Any) -> Any:
        result = merge(one, other, mode)
        shapes = (getattr(value, "shape", ()) for value in (result, one, other))
        for size, *alternatives in zip(*shapes, strict=True):
            if has_free_unbacked_symbols(size) and any(map(_is_of_inputs, alternatives)):
                ranges = mode.shape_env.var_to_range
                known = ranges[size.node.expr]
                ranges[size.node.expr] = ValueRanges(min(known.lower, 1), known.upper)
        return result

    with MERGE_OF_BRANCHES.applied(merged):
        yield


def _is_of_inputs(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not has_free_unbacked_symbols(size)


def _rebinding(run_node: Callable[..., Any]) -> Callable[..., Any]:
    def run(interpreter: Any, node: Node) -> Any:
        result = run_node(interpreter, node)
        if node.meta.get("unbacked_bindings") and hasattr(result, "proxy"):
            rebind_unbacked(interpreter.callback.fake_tensor_mode.shape_env, node, result.data)
        return result

    return run


def _copy_of_view(view: Any, _mode: Any, _copy: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    numbers = [number for number in (*x.shape, *args, *kwargs.values()) if isinstance(number, torch.SymInt)]
    if not has_free_unbacked_symbols(numbers):
        return NotImplemented
    environment: Any = numbers[0].node.shape_env
    result = view(x, *args, **kwargs)
    # A copy has no offset, for which the view may have made a symbol.
    environment.ignorable_fresh_unbacked_symbols += free_unbacked_symbols(result.storage_offset())
    return x.new_empty(result.shape)


def _at_large_sizes(dim_order: Callable[..., Any]) -> Callable[..., Any]:
    def ordered(strides: Sequence[Any], sizes: Sequence[Any] | None = None) -> Any:
        if not has_free_unbacked_symbols(list(strides)):
            return dim_order(strides, sizes)
        if len(strides) == 2:
            # PyTorch traces the one column of `nonzero` as column-major, which no kernel would accept.
            return (0, 1)
        return dim_order(tuple(map(_large, strides)), sizes and tuple(map(_large, sizes)))

    return ordered


def _large(number: int | torch.SymInt) -> int:
    if isinstance(number, int):
        return number
    formula = number.node.expr
    return max(int(formula.subs(dict.fromkeys(formula.free_symbols, _LARGE_SIZE))), 1)
