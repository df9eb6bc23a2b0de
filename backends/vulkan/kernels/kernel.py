"""How one operator of the runtime is described."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Call, Layout, Operand, Shaped, SymInt, Tensor, Weight
from ptekit.backends.vulkan.kernels.parameter import Parameter, ParameterKind
from ptekit.backends.vulkan.target import Feature, Needs, Target, to_store
from ptekit.exir_ext.graph.operators import call_in_order
from ptekit.exir_ext.verdict import Refusal, require

Arguments = Mapping[str, Any]

FLOATS = (torch.float32, torch.float16)
NUMBERS = (*FLOATS, torch.int32)
ANY_DTYPE = (*NUMBERS, torch.bool)


class KnownFault(Refusal):
    """The runtime has been seen to fail on this. Any other refusal may only mean that it was never tried."""


def require_no_fault(condition: object, fault: str) -> None:
    if not condition:
        raise KnownFault(fault)


class Padding(Enum):
    """What a kernel leaves in the unused lanes of a texture's last texel.

    Convolutions and matrix products multiply those lanes by zero, so an infinity there makes a NaN.
    """

    FINITE = auto()
    AS_FINITE_AS_INPUTS = auto()
    ANYTHING = auto()


class Precision(Enum):
    """Whether a kernel may work in float16."""

    # Unless an input had to be float32.
    INHERITS = auto()
    # Even then, since its result is no longer on the scale of its inputs.
    RESCALES = auto()
    # Never: it could overflow, or it needs every digit.
    FLOAT32 = auto()


class Option(NamedTuple):
    read: Layout
    written: Layout


# A single layout holds for arguments and results alike.
Layouts = Sequence[Layout | Option]


@dataclass(frozen=True)
class Kernel:
    """Each function here takes the arguments by keyword."""

    name: str
    parameters: Mapping[str, Parameter]
    # A shape, a list of shapes or a size. It raises a Refusal if the arguments would not work.
    result: Callable[..., Any]
    # What it writes, in PyTorch: its results, then the new contents of its state.
    reference: Callable[..., Any]
    # What its data may be. All of it must be the same.
    dtypes: Sequence[torch.dtype] = FLOATS
    # What its results may be, if not that.
    gives: Sequence[torch.dtype] = ()
    # The dtypes of the results after the first, if they differ from its own.
    also_gives: Sequence[torch.dtype] = ()
    layouts: Layouts | Callable[..., Layouts] = tuple(Layout)
    # Whether floats in any other layouts are known to crash it, or to give wrong numbers.
    faults_on_other_layouts: bool = False
    # Whether each element of its result follows from those at the same place in its operands, broadcast.
    is_pointwise: bool = False
    # Whether it only moves elements.
    is_copy: bool = False
    # Whether it reads no more of an operand than it writes.
    selects: bool = False
    # Whether it reads its input again for every few outputs, so that its arithmetic sets its pace.
    rereads: bool = False
    padding: Padding = Padding.ANYTHING
    # The parameter whose padding it multiplies by zero.
    reads_padding_of: str | None = None
    precision: Precision | Callable[..., Precision] = Precision.INHERITS
    # Beyond those that storing its tensors takes.
    features: frozenset[Feature] = frozenset()
    # Beyond its tensors and uploads. It is also given its `result`, the layout `written`, and the `target`.
    needs: Callable[..., Sequence[Needs]] = lambda **_: ()
    # The bytes that it allocates for itself.
    scratch: Callable[..., int] = lambda **_: 0
    # For each element that it writes: multiplications, or else elements read.
    work: Callable[..., int] = lambda **_: 1
    # The shaders that it starts.
    dispatches: Callable[..., int] = lambda **_: 1
    # The arguments that `reference` is to get in place of weights which it would decode on every call.
    decoded: Callable[..., Arguments] | None = None
    # Words for what its shaders tell apart, besides dtypes and layouts. See `ledger.py`.
    variant: Callable[..., Sequence[str]] = lambda **_: ()

    def bind(self, *args: Any) -> dict[str, Any]:
        self._require_count(len(args))
        return dict(zip(self.parameters, args, strict=True))

    def call(
        self, args: Arguments, results: Sequence[Tensor | SymInt], debug_handles: tuple[int, ...] = ()
    ) -> Call:
        in_place = tuple(
            name for name, parameter in self.parameters.items() if parameter.kind is ParameterKind.STATE
        )
        return Call(self.name, dict(args), list(results), debug_handles, in_place)

    def admits(self, args: Arguments) -> bool:
        """Whether each argument is of the right kind."""
        return args.keys() == self.parameters.keys() and all(
            parameter.admits(args[name]) for name, parameter in self.parameters.items()
        )

    def infer(self, args: Arguments) -> list[Any]:
        """Checks the arguments, and gives the shape or the size of each result."""
        self._require_count(len(args))
        for name, parameter in self.parameters.items():
            if not parameter.admits(args[name]):
                raise Refusal(f"the argument {name} of {self.name} must be {parameter}")
        dtypes = {value.dtype for value in self.data(args)}
        if len(dtypes) > 1 or not dtypes.issubset(self.dtypes):
            raise Refusal(f"{self.name} has no shader for {' with '.join(sorted(map(str, dtypes)))}")
        inferred = self.result(**{name: plain_sizes(arg) for name, arg in args.items()})
        return inferred if isinstance(inferred, list) else [inferred]

    def data(self, args: Arguments) -> Iterator[Operand]:
        """The arguments that share the dtype which the kernel computes in."""
        for name, parameter in self.parameters.items():
            if parameter.is_data:
                tensors = parameter.tensors(args[name])
                yield from (x for x in tensors if not (parameter.may_be_half and x.dtype == torch.float16))

    def operands(self, args: Arguments) -> Iterator[tuple[Parameter, Operand]]:
        """The arguments that a shader finds in GPU memory."""
        for name, parameter in self.parameters.items():
            if parameter.is_operand:
                yield from ((parameter, operand) for operand in parameter.tensors(args[name]))

    def result_dtypes(self, args: Arguments) -> Sequence[torch.dtype]:
        return self.gives or [value.dtype for value in self.data(args)][:1]

    def precision_for(self, args: Arguments) -> Precision:
        return self.precision(**args) if callable(self.precision) else self.precision

    def takes(self, args: Arguments, results: Sequence[Shaped], target: Target) -> list[Option]:
        """The layouts that would work on a device of any size."""
        layouts = self.layouts(**args) if callable(self.layouts) else self.layouts
        options = [Option(each, each) if isinstance(each, Layout) else each for each in layouts]
        operands = list(self.operands(args))
        return [
            option
            for option in options
            if all(target.has_rank_for(x, parameter.layouts(option.read)[0]) for parameter, x in operands)
            and all(target.has_rank_for(result, option.written) for result in results)
        ]

    def all_needs(
        self, args: Arguments, results: Sequence[Shaped], option: Option, target: Target
    ) -> list[Needs]:
        weights = (arg for arg in args.values() if isinstance(arg, Weight))
        return [
            *(
                to_store(x, parameter.layouts(option.read)[0], is_written=isinstance(x, Weight))
                for parameter, x in self.operands(args)
            ),
            *(to_store(result, option.written, is_written=True) for result in results),
            *map(to_upload, weights),
            *(
                self.needs(written=option.written, result=results[0], target=target, **args)
                if results
                else ()
            ),
            Needs(features=self.features),
        ]

    def fits(self, args: Arguments, results: Sequence[Shaped], target: Target) -> bool:
        options = self.takes(args, results, target)
        return any(
            not any(map(target.excess, self.all_needs(args, results, each, target))) for each in options
        )

    def options(self, args: Arguments, results: Sequence[Shaped], target: Target) -> list[Option]:
        """The layouts in which the call fits the target, or else those that come closest."""
        excesses = {
            option: sum(map(target.excess, self.all_needs(args, results, option, target)))
            for option in self.takes(args, results, target)
        }
        return [option for option, excess in excesses.items() if excess == min(excesses.values())]

    def operations(self, args: Arguments, results: Sequence[Shaped]) -> int:
        """Multiplications, or else elements read."""
        written = results[0] if results else next(self.data(args))
        return math.prod(written.bounds) * self.work(**args)

    def cost(self, args: Arguments, results: Sequence[Shaped], target: Target) -> int:
        """An estimate, in units of one element copied."""
        return target.dispatch_cost + self.operations(args, results)

    def _require_count(self, count: int) -> None:
        if count != len(self.parameters):
            raise KnownFault(f"{self.name} takes {len(self.parameters)} arguments, not {count}")


KERNELS: dict[str, Kernel] = {}


def kernel(
    operators: OpOverload | str | Sequence[OpOverload | str],
    parameters: Mapping[str, Parameter],
    **facts: Any,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers operators, with the decorated function as their `Kernel.result`.

    One that is given as an ATen operator has its name and, unless `reference` says otherwise, its meaning.
    """

    def register(result: Callable[..., Any]) -> Callable[..., Any]:
        for operator in operators if isinstance(operators, list) else [operators]:
            meaning: dict[str, Any] = (
                {"reference": _same_as(operator)} if isinstance(operator, OpOverload) else {}
            )
            KERNELS[str(operator)] = Kernel(str(operator), parameters, result, **meaning | facts)
        return result

    return register


def to_upload(weight: Weight) -> Needs:
    """Every weight passes through one buffer."""
    return Needs(buffer_bytes=math.prod(weight.shape) * weight.dtype.itemsize)


def to_pack(weight: Weight) -> Needs:
    """Without 16-bit storage, the runtime's shaders that pack a matrix misread a float16 one."""
    return Needs(features=frozenset([Feature.FLOAT16] * (weight.dtype == torch.float16)))


def buffer_for_sums(x: Shaped) -> tuple[Layout, ...]:
    """A texture's shaders sum in float32 whatever they store, and a buffer's in the type that they store."""
    return () if x.dtype == torch.float16 else (Layout.BUFFER,)


def require_axis(x: Shaped, axis: int) -> None:
    require(0 <= axis < x.rank, f"axis {axis} is not one of {x.rank}")


def axis_word(x: Shaped, axis: int) -> str:
    """Shaders count axes from the last."""
    return f"axis {axis - x.rank if axis >= 0 else axis}"


def words(**flags: object) -> list[str]:
    """For `Kernel.variant`: the names of those that are true."""
    return [name.replace("_", " ") for name, is_set in flags.items() if is_set]


def _same_as(operator: OpOverload) -> Callable[..., Any]:
    return lambda **args: call_in_order(operator, list(args.values()))


def plain_sizes(arg: Any) -> Any:
    if isinstance(arg, list):
        return [plain_sizes(item) for item in arg]
    return arg.size if isinstance(arg, SymInt) else arg
