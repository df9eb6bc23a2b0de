"""The typed graph: the runtime's own calls and values, as objects."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from ptekit.exir_ext.graph.sizes import Shape, Size, bound

Extents = tuple[int, int, int]

# Shaders give a buffer's elements one row of work groups, 64 to a group, and Vulkan promises 65,535 groups.
MAX_WORK_GROUPS = 65_535
MAX_BUFFER_ELEMENTS = 64 * MAX_WORK_GROUPS
MAX_RANK = 8
MAX_TEXTURE_RANK = 4


class Layout(Enum):
    """A texture's texel holds four neighbours along one axis of (batch, channels, height, width)."""

    WIDTH = "width-packed texture"
    CHANNELS = "channels-packed texture"
    BUFFER = "buffer"

    @property
    def packed_axis(self) -> int:
        return -3 if self is Layout.CHANNELS else -1


class Shaped:
    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(map(bound, self.shape))

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def size(self, axis: int) -> Size:
        """As the runtime has it: 1 for an axis before the first."""
        return self.shape[axis] if -axis <= self.rank else 1


@dataclass(eq=False)
class Tensor(Shaped):
    """A tensor on the GPU: float32, float16, int32 or bool."""

    shape: Shape
    layout: Layout | None = None
    # Tensors with one number share an allocation. None is an allocation of its own.
    memory: int | None = None
    dtype: torch.dtype = torch.float32


class Constant(Shaped):
    """A weight, as the file holds it. While a node is only judged, `data` is a meta tensor."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data
        self.shape = tuple(data.shape)
        self.dtype = data.dtype


@dataclass(eq=False)
class SymInt:
    """A size that the runtime recomputes whenever an input's shape changes."""

    size: Size


Operand = Tensor | Constant


@dataclass(eq=False)
class Call:
    name: str
    # Tensors, constants, sizes, plain values and lists of them.
    args: list[Any]
    results: list[Tensor | SymInt]
    debug_handles: tuple[int, ...] = ()

    def reads(self) -> Iterator[Tensor | Constant | SymInt]:
        for arg in self.args:
            for item in arg if isinstance(arg, list) else (arg,):
                if isinstance(item, Tensor | Constant | SymInt):
                    yield item


@dataclass
class Graph:
    inputs: list[Tensor | SymInt] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def drop_unused_calls(graph: Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for call in reversed(graph.calls):
        if needed.intersection(call.results):
            kept.append(call)
            needed.update(call.reads())
    graph.calls = kept[::-1]


def identity(value: Any) -> Any:
    """A key under which equal arguments meet. Plain ones go by text: 1, 1.0 and True differ in type."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    return value if isinstance(value, Tensor | Constant | SymInt) else repr(value)


def texture_extents(tensor: Shaped, layout: Layout) -> Extents:
    sizes = [bound(tensor.size(axis)) for axis in (-4, -3, -2, -1)]
    sizes[layout.packed_axis] = -(-sizes[layout.packed_axis] // 4)
    batch, channels, height, width = sizes
    return width, height, channels * batch


def fits(tensor: Shaped, layout: Layout, limits: Extents) -> bool:
    if layout is Layout.BUFFER:
        return tensor.rank <= MAX_RANK and math.prod(tensor.bounds) <= MAX_BUFFER_ELEMENTS
    extents = texture_extents(tensor, layout)
    return tensor.rank <= MAX_TEXTURE_RANK and all(
        size <= limit for size, limit in zip(extents, limits, strict=True)
    )


def stored_elements(tensor: Shaped, layout: Layout) -> int:
    """How many elements a tensor takes up, its texels' padding included."""
    return (
        math.prod(tensor.bounds)
        if layout is Layout.BUFFER
        else 4 * math.prod(texture_extents(tensor, layout))
    )
