"""The values that calls write: tensors, state and sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import Any

import torch

from ptekit.exir_ext.graph.sizes import Shape, Size, bound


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
    """A tensor on the GPU: float32, float16, int32 or bool. One call writes it, unless it is State."""

    shape: Shape
    layout: Layout | None = None
    # Tensors with one number share an allocation. None is an allocation of its own.
    memory: int | None = None
    dtype: torch.dtype = torch.float32
    # Uploading or reading back a texture of bools needs 8-bit storage, so ptekit declares them as bytes.
    is_declared_bool: bool = False


class State(Tensor):
    """Overwritten by calls, and kept from one run to the next. Unless it is uploaded, it starts as anything.

    A call that reads it sees what was last written, so the order of calls matters.
    """


@dataclass(eq=False)
class ForeignTensor(Tensor):
    """From another exporter's file, in a layout that ptekit never chooses."""

    storage: str = ""
    # Of a texture, counted from the last.
    packed_axis: int | None = None
    is_2d: bool = False


@dataclass(eq=False)
class Joined(Tensor):
    """While calls are being split: parts side by side, which may be Joined in turn. No call keeps one.

    Along a dynamic axis the parts have fixed sizes that cover its bound, and hold anything past its end.
    """

    parts: Sequence[Any] = ()
    axis: int = 0

    @property
    def edges(self) -> list[int]:
        return [0, *accumulate(part.bounds[self.axis] for part in self.parts)]


@dataclass(eq=False)
class SymInt:
    """A size that the runtime recomputes whenever an input's shape changes."""

    size: Size
