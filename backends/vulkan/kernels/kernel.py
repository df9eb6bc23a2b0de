"""The record that describes one operator of the runtime, and the table of those records."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Call, Layout, Operand, Shaped, SymInt, Tensor, Weight
from ptekit.backends.vulkan.kernels.parameter import Parameter, ParameterKind
from ptekit.backends.vulkan.target import Feature, Needs, Target, needs_to_store
from ptekit.exir_ext.graph.operators import call_in_order
from ptekit.exir_ext.verdict import Refusal, require

Arguments = Mapping[str, Any]

FLOATS = (torch.float32, torch.float16)
NUMBERS = (*FLOATS, torch.int32)
ANY_DTYPE = (*NUMBERS, torch.bool)


class KnownFault(Refusal):
    """A refusal of something on which the runtime has been seen to fail.

    Any other refusal may only mean that the call was never tried.
    """


def require_no_fault(condition: object, fault: str) -> None:
    if not condition:
        raise KnownFault(fault)


class Padding(Enum):
    """What a kernel leaves in the unused lanes of a texture's last texel.

    Convolutions and matmuls multiply those lanes by zero, so an infinity there makes a NaN.
    """

    FINITE = auto()
    AS_FINITE_AS_INPUTS = auto()
    ANYTHING = auto()


class Precision(Enum):
    """Whether a kernel may compute in fp16."""

    # It may, unless one of its inputs had to be float32.
    INHERITS = auto()
    # It may even after a float32 input, since its result is not on the scale of its inputs.
    RESCALES = auto()
    # It may not: it could overflow, or it needs full precision.
    FLOAT32 = auto()


class LayoutChoice(NamedTuple):
    """The layout in which a kernel reads its operands, and the layout in which it writes its results."""

    read: Layout
    written: Layout


# A single layout holds for arguments and results alike.
Layouts = Sequence[Layout | LayoutChoice]


@dataclass(frozen=True)
class Kernel:
    """One operator of the runtime. Each field that is a function takes the call's arguments by keyword."""

    name: str
    parameters: Mapping[str, Parameter]
    # Infers the result: a shape, a list of shapes or a size. It raises a Refusal for arguments that the
    # runtime does not support.
    result: Callable[..., Any]
    # Computes in PyTorch what the kernel writes: its results, then the new contents of its state.
    reference: Callable[..., Any]
    # The dtypes that the kernel can compute in. All of its data arguments must have the same one.
    dtypes: Sequence[torch.dtype] = FLOATS
    # The dtypes that the first result may have, if it does not have the dtype of the data.
    first_result_dtypes: Sequence[torch.dtype] | Callable[..., Sequence[torch.dtype]] = ()
    # The dtypes of the later results, if they differ from that of the first.
    other_result_dtypes: Sequence[torch.dtype] = ()
    layouts: Layouts | Callable[..., Layouts] = tuple(Layout)
    # Whether floats in any other layouts are known to crash it, or to give wrong numbers.
    faults_on_other_layouts: bool = False
    # Whether each element of the result depends only on the same position of the broadcast operands.
    is_pointwise: bool = False
    # Whether it only moves elements.
    is_copy: bool = False
    # Whether it reads no more of an operand than it writes.
    selects: bool = False
    # Whether it reads its input again for every few outputs, which makes it compute-bound.
    is_compute_bound: bool = False
    padding: Padding = Padding.ANYTHING
    # The parameter whose padding it multiplies by zero.
    reads_padding_of: str | None = None
    precision: Precision | Callable[..., Precision] = Precision.INHERITS
    # The device features that it needs, besides those for storing its tensors.
    features: frozenset[Feature] = frozenset()
    # Returns what it needs of a device, besides room for its tensors and uploads. The function is also given
    # the `result`, the layout `written`, and the `target`.
    needs: Callable[..., Sequence[Needs]] = lambda **_: ()
    # Returns the bytes of scratch memory that it allocates for itself.
    scratch: Callable[..., int] = lambda **_: 0
    # Returns the work for each element that it writes: multiplications, or else elements read.
    work: Callable[..., int] = lambda **_: 1
    # Returns how many shaders it dispatches.
    dispatches: Callable[..., int] = lambda **_: 1
    # Returns the dequantized weights that `reference` gets in place of the quantized ones. The interpreter
    # caches them between runs.
    decoded_weights: Callable[..., Arguments] | None = None
    # Returns labels for the cases that its shaders tell apart, besides dtypes and layouts. See `ledger.py`.
    variant: Callable[..., Sequence[str]] = lambda **_: ()

    def bind(self, *args: Any) -> dict[str, Any]:
        """Returns positional arguments by the names of their parameters."""
        self._require_count(len(args))
        return dict(zip(self.parameters, args, strict=True))

    def call(
        self, args: Arguments, results: Sequence[Tensor | SymInt], debug_handles: tuple[int, ...] = ()
    ) -> Call:
        """Returns a call of this kernel. It does not check the arguments."""
        in_place = tuple(
            name for name, parameter in self.parameters.items() if parameter.kind is ParameterKind.STATE
        )
        return Call(self.name, dict(args), list(results), debug_handles, in_place)

    def admits(self, args: Arguments) -> bool:
        """Says whether each argument is of the right kind."""
        return args.keys() == self.parameters.keys() and all(
            parameter.admits(args[name]) for name, parameter in self.parameters.items()
        )

    def infer(self, args: Arguments) -> list[Any]:
        """Checks the arguments, and returns the shape or the size of each result."""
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
        """Yields the arguments that must have the dtype in which the kernel computes."""
        for name, parameter in self.parameters.items():
            if parameter.is_data:
                for tensor in parameter.tensors(args[name]):
                    if not (parameter.may_be_fp16 and tensor.dtype == torch.float16):
                        yield tensor

    def operands(self, args: Arguments) -> Iterator[tuple[Parameter, Operand]]:
        """Yields the arguments that a shader reads from GPU memory, each after its parameter."""
        for name, parameter in self.parameters.items():
            if parameter.is_operand:
                yield from ((parameter, operand) for operand in parameter.tensors(args[name]))

    def result_dtypes(self, args: Arguments) -> Sequence[torch.dtype]:
        """Returns the dtypes that the first result may have, with the default first."""
        if callable(self.first_result_dtypes):
            return self.first_result_dtypes(**args)
        return self.first_result_dtypes or [value.dtype for value in self.data(args)][:1]

    def precision_for(self, args: Arguments) -> Precision:
        return self.precision(**args) if callable(self.precision) else self.precision

    def supported_layouts(
        self, args: Arguments, results: Sequence[Shaped], target: Target
    ) -> list[LayoutChoice]:
        """Returns the layouts that would work on a device with no limits on size."""
        layouts = self.layouts(**args) if callable(self.layouts) else self.layouts
        options = [LayoutChoice(entry, entry) if isinstance(entry, Layout) else entry for entry in layouts]
        operands = list(self.operands(args))
        return [
            option
            for option in options
            if all(target.has_rank_for(x, parameter.layouts(option.read)[0]) for parameter, x in operands)
            and all(target.has_rank_for(result, option.written) for result in results)
        ]

    def all_needs(
        self, args: Arguments, results: Sequence[Shaped], option: LayoutChoice, target: Target
    ) -> list[Needs]:
        """Returns everything that a call in the given layouts needs of a device."""
        needs = [
            needs_to_store(x, parameter.layouts(option.read)[0], is_written=isinstance(x, Weight))
            for parameter, x in self.operands(args)
        ]
        needs += [needs_to_store(result, option.written, is_written=True) for result in results]
        needs += [needs_to_upload(arg) for arg in args.values() if isinstance(arg, Weight)]
        if results:
            needs += self.needs(written=option.written, result=results[0], target=target, **args)
        needs.append(Needs(features=self.features))
        return needs

    def fits(self, args: Arguments, results: Sequence[Shaped], target: Target) -> bool:
        """Says whether the call is within the target's limits in some layout."""
        options = self.supported_layouts(args, results, target)
        return any(
            not any(map(target.excess, self.all_needs(args, results, option, target))) for option in options
        )

    def options(self, args: Arguments, results: Sequence[Shaped], target: Target) -> list[LayoutChoice]:
        """Returns the layouts in which the call fits the target, or else those that come closest."""
        excesses = {
            option: sum(map(target.excess, self.all_needs(args, results, option, target)))
            for option in self.supported_layouts(args, results, target)
        }
        return [option for option, excess in excesses.items() if excess == min(excesses.values())]

    def operations(self, args: Arguments, results: Sequence[Shaped]) -> int:
        """Returns the call's count of multiplications, or else of elements read."""
        written = results[0] if results else next(self.data(args))
        return math.prod(written.bounds) * self.work(**args)

    def cost(self, args: Arguments, results: Sequence[Shaped], target: Target) -> int:
        """Estimates the call's cost, in units of one element copied."""
        return target.dispatch_cost + self.operations(args, results)

    def _require_count(self, count: int) -> None:
        if count != len(self.parameters):
            raise KnownFault(f"{self.name} takes {len(self.parameters)} arguments, not {count}")


KERNELS: dict[str, Kernel] = {}


def kernel(
    operators: OpOverload | str | Sequence[OpOverload | str],
    parameters: Mapping[str, Parameter],
    **fields: Any,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers operators, with the decorated function as their `Kernel.result`.

    `fields` are the record's other fields. A kernel that is given as an ATen operator takes that operator's
    name and, by default, has that operator as its `reference`.
    """

    def register(result: Callable[..., Any]) -> Callable[..., Any]:
        for operator in operators if isinstance(operators, list) else [operators]:
            defaults: dict[str, Any] = {}
            if isinstance(operator, OpOverload):
                defaults["reference"] = _reference_for(operator)
            KERNELS[str(operator)] = Kernel(str(operator), parameters, result, **defaults | fields)
        return result

    return register


def needs_to_upload(weight: Weight) -> Needs:
    """Returns what uploading a weight needs: every weight passes through one staging buffer."""
    return Needs(buffer_bytes=math.prod(weight.shape) * weight.dtype.itemsize)


def needs_to_pack(weight: Weight) -> Needs:
    """Returns what prepacking a matrix needs. Without 16-bit storage, the shaders misread an fp16 one."""
    return Needs(features=frozenset([Feature.FLOAT16])) if weight.dtype == torch.float16 else Needs()


def buffer_for_sums(x: Shaped) -> tuple[Layout, ...]:
    """Returns the buffer layout if a kernel that accumulates `x` may use it, and otherwise no layout.

    Texture shaders accumulate in float32 whatever they store. Buffer shaders accumulate in the stored dtype.
    """
    return () if x.dtype == torch.float16 else (Layout.BUFFER,)


def require_axis(x: Shaped, axis: int) -> None:
    require(0 <= axis < x.rank, f"axis {axis} is not one of {x.rank}")


def axis_label(x: Shaped, axis: int) -> str:
    """Returns an axis's label for `Kernel.variant`. Like the shaders, it counts from the last axis."""
    return f"axis {axis - x.rank if axis >= 0 else axis}"


def variant_labels(**flags: object) -> list[str]:
    """Returns the names of the flags that are true, as labels for `Kernel.variant`."""
    return [name.replace("_", " ") for name, is_set in flags.items() if is_set]


def _reference_for(operator: OpOverload) -> Callable[..., Any]:
    return lambda **args: call_in_order(operator, list(args.values()))


def plain_sizes(arg: Any) -> Any:
    """Returns an argument with each SymInt replaced by the size that it holds."""
    if isinstance(arg, list):
        return [plain_sizes(item) for item in arg]
    return arg.size if isinstance(arg, SymInt) else arg
