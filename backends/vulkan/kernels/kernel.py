"""How one operator of the runtime is described."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from ptekit.backends.vulkan.graph import Constant, Extents, Layout, Operand, Shaped, SymInt, Tensor, fits
from ptekit.exir_ext.graph.sizes import Dynamic
from ptekit.exir_ext.verdict import Refusal, require


class KnownFault(Refusal):
    """The runtime has been seen to fail on this. Any other refusal may only mean that it was never tried."""


def require_no_fault(condition: object, fault: str) -> None:
    if not condition:
        raise KnownFault(fault)


class Kind(Enum):
    """What an argument must be."""

    TENSOR = "a tensor"
    OPTIONAL_TENSOR = "a tensor or nothing"
    TENSORS = "a list of tensors"
    INDICES = "a tensor of int32"
    CONDITION = "a tensor of bool"
    MEASURED = "a tensor, of which only the shape is read"
    WEIGHT = "a constant"
    OPTIONAL_WEIGHT = "a constant or nothing"
    INT = "a fixed whole number"
    OPTIONAL_INT = "a fixed whole number or nothing"
    INTS = "a list of fixed whole numbers"
    NUMBER = "a fixed number"
    BOOL = "true or false"
    SIZE = "a size"
    OPTIONAL_SIZE = "a size or nothing"
    SIZES = "a list of sizes"
    OPTIONAL_SIZES = "a list of sizes or nothing"
    TEXT = "text"
    NULL = "nothing"

    def admits(self, value: Any) -> bool:
        if self.name.startswith("OPTIONAL_"):
            return value is None or Kind[self.name.removeprefix("OPTIONAL_")].admits(value)
        if self in (Kind.TENSORS, Kind.INTS, Kind.SIZES):
            return isinstance(value, list) and all(map(Kind[self.name[:-1]].admits, value))
        if self in (Kind.INDICES, Kind.CONDITION):
            return Kind.TENSOR.admits(value) and value.dtype == (
                torch.int32 if self is Kind.INDICES else torch.bool
            )
        return type(value) in _TYPES[self]

    @property
    def is_operand(self) -> bool:
        """Whether a shader reads it from GPU memory."""
        return self in (Kind.TENSOR, Kind.OPTIONAL_TENSOR, Kind.INDICES, Kind.CONDITION)


_TYPES: dict[Kind, tuple[type, ...]] = {
    # The layout pass uploads a constant that stands where a tensor must.
    Kind.TENSOR: (Tensor, Constant),
    Kind.MEASURED: (Tensor,),
    Kind.WEIGHT: (Constant,),
    Kind.INT: (int,),
    Kind.NUMBER: (int, float),
    Kind.BOOL: (bool,),
    Kind.SIZE: (int, Dynamic, SymInt),
    Kind.TEXT: (str,),
    Kind.NULL: (type(None),),
}


class Padding(Enum):
    """What a kernel leaves in the unused lanes of a texture's last texel.

    Convolutions and matrix products multiply those lanes by zero, so an infinity there makes a NaN.
    """

    FINITE = auto()
    AS_FINITE_AS_INPUTS = auto()
    ANYTHING = auto()


# The layout of all tensor arguments, and that of all results.
Option = tuple[Layout, Layout]
TEXTURES = (Layout.WIDTH, Layout.CHANNELS)
ANY_LAYOUT = tuple(Layout)
FLOATS = (torch.float32, torch.float16)
NUMBERS = (*FLOATS, torch.int32)
ANY_DTYPE = (*NUMBERS, torch.bool)


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Kind, ...]
    # Takes the arguments. Returns a shape, a list of shapes or a size; raises a Refusal if they won't work.
    result: Callable[..., Any]
    # Or a function of the arguments that gives them. A single layout holds for arguments and results alike.
    layouts: Sequence[Layout | Option] | Callable[..., Sequence[Layout | Option]]
    padding: Padding
    reads_padding: bool
    # What its tensors and weights may be; they must all be the same.
    dtypes: Sequence[torch.dtype]
    # What its results may be, if not that.
    gives: Sequence[torch.dtype]
    # Whether floats in any other layouts are known to crash it, or to give wrong numbers.
    faults_on_other_layouts: bool

    def infer(self, args: Sequence[Any]) -> Any:
        """Checks the arguments, and returns what `result` does."""
        require_no_fault(
            len(args) == len(self.parameters),
            f"{self.name} takes {len(self.parameters)} arguments, not {len(args)}",
        )
        for position, (kind, arg) in enumerate(zip(self.parameters, args, strict=True)):
            require(kind.admits(arg), f"argument {position} of {self.name} must be {kind.value}")
        dtypes = sorted({str(value.dtype) for value in self.data(args)})
        has_shader = len(dtypes) <= 1 and all(value.dtype in self.dtypes for value in self.data(args))
        require(has_shader, f"{self.name} has no shader for {' with '.join(dtypes)}")
        return self.result(*map(_plain_sizes, args))

    def data(self, args: Sequence[Any]) -> Iterator[Operand]:
        """The arguments that share the dtype which the kernel computes in."""
        for kind, arg in zip(self.parameters, args, strict=True):
            if arg is not None and kind.name.removeprefix("OPTIONAL_") in ("TENSOR", "TENSORS", "WEIGHT"):
                yield from arg if kind is Kind.TENSORS else [arg]

    def result_dtypes(self, args: Sequence[Any]) -> Sequence[torch.dtype]:
        return self.gives or [value.dtype for value in self.data(args)][:1]

    def operands(self, args: Sequence[Any]) -> Iterator[Operand]:
        """The arguments that a shader reads from GPU memory."""
        for kind, arg in zip(self.parameters, args, strict=True):
            if kind.is_operand and arg is not None:
                yield arg
            elif kind is Kind.TENSORS:
                yield from arg

    def options(self, args: Sequence[Any], results: Sequence[Shaped], limits: Extents) -> list[Option]:
        """The layouts that the kernel takes and these tensors fit."""
        layouts = self.layouts(*args) if callable(self.layouts) else self.layouts
        pairs = [(layout, layout) if isinstance(layout, Layout) else layout for layout in layouts]
        return [
            (read, written)
            for read, written in pairs
            if all(fits(operand, read, limits) for operand in self.operands(args))
            and all(fits(result, written, limits) for result in results)
        ]


KERNELS: dict[str, Kernel] = {}


def kernel(
    names: str | Sequence[str],
    *parameters: Kind,
    layouts: Sequence[Layout | Option] | Callable[..., Sequence[Layout | Option]] = ANY_LAYOUT,
    padding: Padding = Padding.ANYTHING,
    reads_padding: bool = False,
    dtypes: Sequence[torch.dtype] = FLOATS,
    gives: Sequence[torch.dtype] = (),
    faults_on_other_layouts: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers operators. The function gives the shape of their result; see `Kernel.result`."""

    def register(result: Callable[..., Any]) -> Callable[..., Any]:
        for name in [names] if isinstance(names, str) else names:
            KERNELS[name] = Kernel(
                name,
                parameters,
                result,
                layouts,
                padding,
                reads_padding,
                dtypes,
                gives,
                faults_on_other_layouts,
            )
        return result

    return register


def buffer_for_sums(x: Shaped) -> tuple[Layout, ...]:
    """A texture's shaders sum in float32 whatever they store, and a buffer's in the type that they store."""
    return () if x.dtype == torch.float16 else (Layout.BUFFER,)


def require_axis(x: Shaped, axis: int) -> None:
    require(0 <= axis < x.rank, f"axis {axis} is not one of {x.rank}")


def _plain_sizes(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_plain_sizes(item) for item in arg]
    return arg.size if isinstance(arg, SymInt) else arg
