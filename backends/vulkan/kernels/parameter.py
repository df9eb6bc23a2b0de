"""The kinds of argument that kernels take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Joined, Layout, Operand, State, SymInt, Tensor, Weight
from ptekit.exir_ext.graph.sizes import Dynamic


class ParameterKind(Enum):
    """A kind of argument: its description for messages, and the Python types that belong to it."""

    # A weight may be given for a tensor. The layout pass then uploads it.
    TENSOR = "a tensor", (Tensor, State, Weight, Joined)
    STATE = "state", (State,)
    MEASURED = "a tensor, which only the host reads", (Tensor, State)
    WEIGHT = "a constant", (Weight,)
    INT = "a fixed integer", (int,)
    NUMBER = "a fixed number", (int, float)
    BOOL = "true or false", (bool,)
    SIZE = "a size", (int, Dynamic, SymInt)
    TEXT = "text", (str,)
    NULL = "nothing", (type(None),)

    def __init__(self, description: str, types: tuple[type, ...]) -> None:
        self.description = description
        self.types = types


@dataclass(frozen=True)
class Parameter:
    """What one argument of a kernel must be."""

    kind: ParameterKind
    is_list: bool = False
    is_optional: bool = False
    # None stands for the dtype that the kernel computes in.
    dtype: torch.dtype | None = None
    # Maps the layout that the kernel works in to the layouts that this argument may have, the best first.
    layouts: Callable[[Layout], Sequence[Layout]] = lambda layout: (layout,)
    # Whether it may be fp16 in a kernel that computes in float32. The texture sampler then upcasts it.
    may_be_fp16: bool = False
    # Whether its magnitude carries over to the result, even in a kernel that rescales its other inputs.
    keeps_its_scale: bool = False

    @property
    def is_operand(self) -> bool:
        """Says whether a shader reads the argument from GPU memory, in a layout that ptekit chooses."""
        return self.kind in (ParameterKind.TENSOR, ParameterKind.STATE)

    @property
    def is_data(self) -> bool:
        """Says whether the argument has the dtype that the kernel computes in."""
        return self.dtype is None and (self.is_operand or self.kind is ParameterKind.WEIGHT)

    def admits(self, arg: Any) -> bool:
        if arg is None and self.is_optional:
            return True
        return isinstance(arg, list) == self.is_list and all(
            type(item) in self.kind.types and (self.dtype is None or item.dtype == self.dtype)
            for item in (arg if self.is_list else [arg])
        )

    def tensors(self, arg: Any) -> Iterator[Operand]:
        """Yields the tensors in an argument, which may be a tensor, a list of tensors or None."""
        if arg is not None:
            yield from arg if self.is_list else [arg]

    def __str__(self) -> str:
        text = self.kind.description + (f" of {self.dtype}" if self.dtype else "")
        if self.is_list:
            text = f"a list, each item {text}"
        if self.is_optional:
            text += ", or nothing"
        return text


def optional(parameter: Parameter) -> Parameter:
    return replace(parameter, is_optional=True)


def list_of(parameter: Parameter) -> Parameter:
    return replace(parameter, is_list=True)


TENSOR = Parameter(ParameterKind.TENSOR)
INDICES = Parameter(ParameterKind.TENSOR, dtype=torch.int32)
MASK = Parameter(ParameterKind.TENSOR, dtype=torch.bool)
# A tensor that the kernel updates in place.
STATE = Parameter(ParameterKind.STATE)
MEASURED = Parameter(ParameterKind.MEASURED)
WEIGHT = Parameter(ParameterKind.WEIGHT)
WEIGHT_OR_FP16 = Parameter(ParameterKind.WEIGHT, may_be_fp16=True)
INT = Parameter(ParameterKind.INT)
INTS = list_of(INT)
NUMBER = Parameter(ParameterKind.NUMBER)
BOOL = Parameter(ParameterKind.BOOL)
SIZE = Parameter(ParameterKind.SIZE)
SIZES = list_of(SIZE)
TEXT = Parameter(ParameterKind.TEXT)
NULL = Parameter(ParameterKind.NULL)
