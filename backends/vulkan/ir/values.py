"""The values that calls write: tensors, state and sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import Any

import torch

from ptekit.exir_ext.graph.sizes import Shape, Size, bound


class Layout(Enum):
    """How a tensor is stored on the GPU.

    A texture's texel holds four neighbours along one axis of (batch, channels, height, width).
    """

    WIDTH = "width-packed texture"
    CHANNELS = "channels-packed texture"
    BUFFER = "buffer"

    @property
    def packed_axis(self) -> int:
        return -3 if self is Layout.CHANNELS else -1


class Shaped:
    """The base of every value that has a shape and a dtype."""

    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bounds(self) -> tuple[int, ...]:
        """Returns the shape, with each dynamic size at its upper bound."""
        return tuple(map(bound, self.shape))

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def size(self, axis: int) -> Size:
        """Returns the size of an axis. As in the runtime, an axis before the first has size 1."""
        return self.shape[axis] if -axis <= self.rank else 1


@dataclass(eq=False)
class Tensor(Shaped):
    """A tensor on the GPU: float32, float16, int32, int8 or bool. One call writes it, unless it is State."""

    shape: Shape
    layout: Layout | None = None
    # Tensors with the same number share an allocation. With None, the tensor has an allocation of its own.
    memory: int | None = None
    dtype: torch.dtype = torch.float32
    # Whether the payload declares it as bool. Uploading or reading back a texture of bools needs 8-bit
    # storage, so ptekit normally declares bools as bytes.
    is_declared_bool: bool = False


class State(Tensor):
    """A tensor that calls overwrite, and that is kept from one run to the next.

    Its first contents are undefined unless they are uploaded. A call that reads it sees what was last
    written, so the order of calls matters.
    """


@dataclass(eq=False)
class ForeignTensor(Tensor):
    """A tensor from another exporter's file, in a layout that ptekit never chooses."""

    storage: str = ""
    # The packed axis of a texture, as a negative index. It is None for a buffer.
    packed_axis: int | None = None
    is_2d: bool = False


@dataclass(eq=False)
class Joined(Tensor):
    """A concatenation that has not been computed. Its parts may be Joined in turn.

    It exists only while calls are being split, and no call of a finished graph reads one. Along a dynamic
    axis, the parts have fixed sizes that cover the upper bound, and their contents past the actual size are
    undefined.
    """

    parts: Sequence[Any] = ()
    axis: int = 0

    @property
    def edges(self) -> list[int]:
        """Returns the offset at which each part starts, and then the total length."""
        return [0, *accumulate(part.bounds[self.axis] for part in self.parts)]


@dataclass(eq=False)
class SymInt:
    """A size that the runtime recomputes whenever an input's shape changes."""

    size: Size
