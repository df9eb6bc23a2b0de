"""A float32 tensor whose elements stay in a file, in the dtype that they have there.

A model with such weights runs, and is traced, like any other. An operator gets float32 copies of its lazy
operands, which last only for that call. Views stay lazy, and linear layers and lookups copy only a part.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.offload.heap import release_freed_memory
from ptekit.exir_ext.offload.linear import LARGE_WEIGHT, is_large_linear, linear_in_blocks
from ptekit.exir_ext.offload.mapped_files import Spill, release_pages
from ptekit.exir_ext.torch_internals import (
    is_composite,
    schema_of,
    without_subclass_functions,
    wrapper_tensor,
)

aten = torch.ops.aten

# These only pick elements or compare them, which is exact in the stored dtype.
_SELECTIONS = (aten.embedding, aten.index_select, aten.index, aten.amin, aten.amax, aten.aminmax, aten.equal)
# These give whole weights in a new arrangement, as when experts are stacked. Their results go into a file.
_REARRANGEMENTS = (aten.cat, aten.stack, aten.clone)
# Float32 holds every value of these dtypes.
_STORED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_linear: ContextVar[Callable[..., torch.Tensor]] = ContextVar("linear")


@dataclass(eq=False)
class _Storage:
    """What a lazy tensor shares with its views."""

    # A vector in a mapped file. The first write replaces it with a float32 copy in memory.
    elements: torch.Tensor
    spill: Spill
    is_written: bool = False


class LazyTensor(torch.Tensor):
    """A float32 tensor that reads its elements from a mapped file each time that they are used."""

    shared: _Storage
    # The shape, the strides and the offset. PyTorch would give each through `__torch_function__`.
    geometry: tuple[Sequence[int], Sequence[int], int]

    @classmethod
    def of(cls, stored: torch.Tensor, spill: Spill) -> Self:
        """Wraps a contiguous float tensor. `spill` takes the weights that are rearranged from it."""
        return cls.viewing(_Storage(stored.view(-1), spill), stored)

    @classmethod
    def viewing(cls, storage: _Storage, view: torch.Tensor) -> Self:
        layout = view.shape, view.stride(), int(view.storage_offset())
        # PyTorch cannot make an inference tensor a view of an ordinary one.
        with torch.inference_mode(False):
            tensor = wrapper_tensor(cls, *layout, torch.float32)
        tensor.shared = storage
        tensor.geometry = layout
        return tensor

    @property
    def stored(self) -> torch.Tensor:
        """The elements in their stored dtype, as a plain tensor that must not be written to."""
        return self.shared.elements.as_strided(*self.geometry)

    def data_ptr(self) -> int:
        """Returns the address of the stored elements, which tells tied weights from others."""
        return self.stored.data_ptr()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise NotImplementedError("a weight that stays in its file cannot change its shape or dtype")
        if isinstance(value, LazyTensor) and value.geometry == self.geometry:
            self.shared = value.shared
        else:
            self.shared = _Storage(self.shared.elements, self.shared.spill)
            self.detach().copy_(value.detach())

    def __deepcopy__(self, _memo: Any) -> torch.Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, stored as {self.stored.dtype})"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with without_subclass_functions():
            # By the time of `__torch_dispatch__`, a linear layer has become one of several matmuls.
            is_linear = function in (F.linear, aten.linear.default)
            return (_linear.get(linear) if is_linear else function)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if schema_of(op).is_mutable:
            return _write(op, args, kwargs)
        if op.is_view or op is aten._unsafe_view.default:
            return _view(op, args, kwargs)
        if op.overloadpacket in _SELECTIONS:
            return tree_map_only(torch.Tensor, torch.Tensor.float, _on_stored(op, args, kwargs))
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if op.overloadpacket in _REARRANGEMENTS and all(isinstance(x, LazyTensor) for x in tensors):
            return _spilled(_on_stored(op, args, kwargs), like=tensors[0])
        args, kwargs = tree_map_only(LazyTensor, in_memory, (args, kwargs))
        return op(*args, **kwargs)


def stored_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor with the same values and no copy. A lazy tensor's may have a narrower dtype."""
    return tensor.stored if isinstance(tensor, LazyTensor) else tensor


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain copy of a lazy tensor, and any other tensor as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    stored = tensor.stored
    copy = stored.to(torch.float32, copy=True)
    release_pages(stored)
    return copy


def set_aside(tensor: torch.Tensor, spill: Spill | None) -> torch.Tensor:
    """Moves a large float tensor into a file, and returns it as a lazy one. With no `spill`, it stays.

    A lazy tensor that has been written to goes back to a file in place, and parts from its views.
    """
    if spill is None or tensor.dtype not in _STORED_DTYPES or tensor.numel() < LARGE_WEIGHT:
        return tensor
    if not isinstance(tensor, LazyTensor):
        tensor = LazyTensor.of(spill.moved(tensor.detach().contiguous()), spill)
    elif tensor.shared.is_written:
        tensor.shared = _Storage(spill.moved(tensor.shared.elements), spill)
    else:
        return tensor
    release_freed_memory()
    return tensor


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Computes `F.linear`, with the same bits for a lazy weight as for one in memory."""
    if is_large_linear(input, weight):
        return linear_in_blocks(in_memory(input), stored_elements(weight), bias)
    return F.linear(input, weight, bias)


@contextmanager
def replacing_linear(replacement: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Makes a function like `linear` compute the linear layers that have a lazy operand, within the block."""
    token = _linear.set(replacement)
    try:
        yield
    finally:
        _linear.reset(token)


def _view(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    base, *others = args
    if not isinstance(base, LazyTensor):
        return op(*tree_map_only(LazyTensor, in_memory, args), **kwargs)
    if op is aten.view.dtype:
        return op(_for_writing(base), *others)
    if is_composite(op):
        # In inference mode, calls such as `reshape` and `to` arrive whole, and they may copy.
        return op.decompose(*args, **kwargs)
    views = op(base.stored, *others, **kwargs)
    return tree_map_only(torch.Tensor, lambda view: LazyTensor.viewing(base.shared, view), views)


def _on_stored(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = op(*tree_map_only(LazyTensor, stored_elements, args), **kwargs)
    for operand in tree_leaves(args):
        if isinstance(operand, LazyTensor):
            release_pages(operand.stored)
    return result


def _spilled(dense: torch.Tensor, like: Any) -> LazyTensor:
    spill = like.shared.spill
    elements = spill.moved(dense.as_strided([dense.numel()], [1]))
    return LazyTensor.viewing(_Storage(elements, spill), dense)


def _write(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an in-place operator. What it writes to moves into memory, so the file never changes."""
    if op is aten.detach_.default:
        return args[0]
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"a weight that stays in its file cannot take {op}")
    parameters = schema_of(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | dict(kwargs)
    written = {each.name for each in parameters if each.alias_info and each.alias_info.is_write}
    plain = {
        name: tree_map_only(LazyTensor, _for_writing if name in written else in_memory, value)
        for name, value in given.items()
    }
    result = op(*list(plain.values())[: len(args)], **{name: plain[name] for name in kwargs})
    return next((given[name] for name in written if plain.get(name) is result), result)


def _for_writing(tensor: LazyTensor) -> torch.Tensor:
    storage = tensor.shared
    if not storage.is_written:
        storage.elements = in_memory(LazyTensor.of(storage.elements, storage.spill))
        storage.is_written = True
    return tensor.stored
