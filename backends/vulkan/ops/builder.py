"""Appends calls to a typed graph, refusing any that the runtime would get wrong."""

from collections.abc import Callable, Mapping
from functools import wraps
from itertools import chain, repeat
from typing import Any, TypeVar, cast

import sympy
import torch

from ptekit.backends.vulkan.ir import Call, Graph, Operand, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import argument_key
from ptekit.backends.vulkan.kernels import KERNELS, Kernel
from ptekit.backends.vulkan.kernels.int8 import DEQUANTIZE, DEQUANTIZE_SETTINGS
from ptekit.backends.vulkan.kernels.movement import COPY, PREPACK
from ptekit.backends.vulkan.kernels.parameter import Parameter
from ptekit.backends.vulkan.kernels.pointwise import CONVERT, UNUSED_SETTINGS
from ptekit.backends.vulkan.kernels.sizes import READ_SIZE, SYM_SIZE
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature, Target
from ptekit.exir_ext.graph.sizes import Dynamic, Size, bound
from ptekit.exir_ext.transforms.sensitive_calls import Sensitivity
from ptekit.exir_ext.verdict import Condition, Refusal, require

_INT32_MAX = 2**31 - 1
MISPLACES_NANS = Condition("the model tests for NaN later, and this lowering would misplace one")

Step = TypeVar("Step", bound=Callable[..., Operand])
# Maps `overridable` steps to their replacements.
Overrides = Mapping[Callable[..., Operand], Callable[..., Operand]]


def overridable(step: Step) -> Step:
    """Marks a step that many rules share, and that a table in `Builder.overrides` may replace.

    The first table that has the step wins. While a replacement runs, only the later tables apply, so it may
    call the step that it replaces.
    """

    @wraps(step)
    def dispatch(builder: "Builder", *args: Any) -> Operand:
        tables = builder.overrides
        for position, table in enumerate(tables):
            if dispatch in table:
                builder.overrides = tables[position + 1 :]
                try:
                    return table[dispatch](builder, *args)
                finally:
                    builder.overrides = tables
        return step(builder, *args)

    return cast(Step, dispatch)


class Builder:
    """The graph under construction, to which rules append calls.

    Rules pass dynamic sizes as plain values, and the builder adds the calls that compute them at run time.
    """

    def __init__(self, options: VulkanOptions, target: Target | None = None) -> None:
        self.options = options
        self.target = target or options.target
        self.graph = Graph()
        self.approximations: list[str] = []
        self.notes: list[str] = []
        # The dynamic sizes of inputs that may be 0.
        self.sizes_that_may_be_zero: set[Dynamic] = set()
        # The debug handles that each new call gets.
        self.debug_handles: tuple[int, ...] = ()
        # The sensitivity of the operator that is being lowered, and the overrides that it calls for.
        self.sensitivity = Sensitivity()
        self.overrides: list[Overrides] = []
        # For common subexpression elimination: the calls that would still give the same result, and their
        # results by kernel, dtype and arguments.
        self._producers: dict[Tensor, Call] = {}
        self._results: dict[Any, Tensor] = {}
        self._symints: dict[Dynamic, SymInt] = {}
        self._axes: dict[Dynamic, tuple[Tensor, int]] = {}
        self._weights: dict[Any, Weight] = {}
        self._shared: dict[Any, Any] = {}

    def add_input(self, value: Tensor | SymInt) -> None:
        self.graph.inputs.append(value)
        self.learn_sizes(value)

    def add_state(self, initial: Weight) -> State:
        """Returns new state, which gets the initial values when the graph loads."""
        state = State(initial.shape, dtype=self.gpu_dtype(initial.dtype))
        self._checked_call(KERNELS[PREPACK], (initial,), into=state)
        return state

    def call(self, name: str, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Calls a kernel, and returns its first result. An identical earlier call is reused."""
        key = (name, dtype, argument_key([*args]))
        if key not in self._results:
            call = self._checked_call(KERNELS[name], args, dtype)
            result = call.tensor_results[0]
            self._results[key] = result
            self._producers[result] = call
        return self._results[key]

    def call_for_all(self, name: str, *args: Any) -> list[Tensor]:
        """Calls a kernel as `call` does, and returns all of its results."""
        return self._producers[self.call(name, *args)].tensor_results

    def shared(self, key: Any, make: Callable[[], Any]) -> Any:
        """Returns what `make` gave for this key, calling it only the first time.

        It is for values that every layer of a model would build alike. They must not depend on state.
        """
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def update(self, name: str, *args: Any) -> None:
        """Calls a kernel that changes state in place."""
        self._checked_call(KERNELS[name], args)

    def adopt(self, call: Call) -> None:
        """Appends an existing call, such as one from another graph, with its results."""
        self.graph.calls.append(call)
        for result in call.results:
            self.learn_sizes(result)
        for state in call.written_state():
            self._forget_users(state)

    def store(self, state: State, value: Operand) -> None:
        """Overwrites all of the state with the value."""
        require(value.shape == state.shape, "state cannot change its shape")
        if value is not state:
            self._checked_call(KERNELS[COPY], (self.cast(value, state.dtype), None), into=state)

    def compute_size(self, name: str, left: Any, right: Any, size: Dynamic) -> None:
        """Computes `size` at run time, by the kernel `name` from the sizes `left` and `right`."""
        require(abs(size.bound) <= _INT32_MAX, "a size does not fit 32 bits")
        kernel = KERNELS[name]
        args = kernel.bind(left, right)
        kernel.infer(args)
        if not self.knows(size):
            self._append(kernel, args, [SymInt(size)])

    def read_size(self, x: Tensor, largest: int) -> Dynamic:
        """Returns an input's first element as a dynamic size.

        `largest` is the value at which the tensors that depend on the size are largest.
        """
        size = Dynamic(sympy.Symbol(f"at_{self.graph.inputs.index(x)}_{largest}", integer=True), largest)
        if not self.knows(size):
            kernel = KERNELS[READ_SIZE]
            args = kernel.bind(x, 0, 0)
            kernel.infer(args)
            self._append(kernel, args, [SymInt(size)])
        return size

    def materialize_size(self, size: Size) -> Size:
        """Returns a size that came from arithmetic, after adding the calls that compute it at run time."""
        if isinstance(size, Dynamic) and not self.knows(size) and size.origin:
            operation, *terms = size.origin
            left, right = map(self.materialize_size, terms)
            self.compute_size(operation.__name__, left, right, size)
        return size

    def cast(self, term: Operand | float, dtype: torch.dtype) -> Operand:
        """Returns a tensor, a weight or a number as an operand of this dtype."""
        if isinstance(term, Operand) and term.dtype == dtype:
            return term
        if isinstance(term, Tensor):
            if term.dtype == torch.uint8:
                # The kernel reads the bytes as signed, so 256 is added to the negative ones.
                signed = self.call(DEQUANTIZE, term, 1.0, 0, *DEQUANTIZE_SETTINGS.values())
                wraps = self.call("aten.div.Tensor_mode", signed, self.cast(256.0, torch.float32), "floor")
                return self.cast(self.call("aten.sub.Tensor", signed, wraps, 256), dtype)
            if dtype == torch.bool:
                return self.call("aten.ne.Scalar", term, 0)
            return self.call(CONVERT, term, *UNUSED_SETTINGS.values(), dtype=dtype)
        require(isinstance(term, Weight | int | float), "a size cannot be an operand")
        key = (argument_key(term), dtype)
        if key not in self._weights:
            self._weights[key] = _cast_constant(term, dtype)
        return self._weights[key]

    def reshaped(self, weight: Weight, shape: tuple[int, ...]) -> Weight:
        """Returns a reshaped weight. It is the same object each time, so that calls on it can be reused."""
        if (weight, shape) not in self._weights:
            self._weights[weight, shape] = weight.reshape(shape)
        return self._weights[weight, shape]

    def gpu_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which the GPU holds such a tensor, or raises a Refusal."""
        if dtype == torch.int64:
            require(self.options.downcast_64_bit, "it has an int64 tensor, and downcast_64_bit is off")
            return torch.int32
        require(dtype in (torch.float32, torch.int32, torch.bool), f"tensors of {dtype} are not lowered")
        return dtype

    def approximate(self, description: str) -> None:
        """Records, for the report, that the operator's lowering is approximate."""
        self.approximations.append(description)

    def keep_in_float32(self, reason: str) -> None:
        """Keeps all calls of the operator that is being lowered in float32, even with `force_fp16`."""
        for handle in self.debug_handles:
            self.graph.float32_reasons.setdefault(handle, reason)

    def may_misplace_nans(self) -> None:
        """Declares that the rule may not give NaN where eager does. It is refused if the model tests for NaN.

        One way to misplace a NaN is to multiply by a zero that eager skips.
        """
        MISPLACES_NANS.require(not self.sensitivity.keeps_nans)

    def producer_args(self, x: Operand, name: str) -> dict[str, Any] | None:
        """Returns the arguments of the call that produced `x`, if that is a call of the kernel `name`.

        It returns None otherwise, and also if one of those arguments has since been overwritten.
        """
        call = self._producers.get(x) if isinstance(x, Tensor) else None
        return call.args if call and call.name == name else None

    def name_size(self, size: Dynamic, value: SymInt) -> None:
        """Records that a run-time value holds this size."""
        self._symints.setdefault(size, value)

    def knows(self, size: int | Dynamic) -> bool:
        """Says whether the size is available at run time."""
        return isinstance(size, int) or size in self._symints or size in self._axes

    def learn_sizes(self, value: Tensor | SymInt) -> None:
        """Records the dynamic sizes that can be read from this value at run time."""
        if isinstance(value, SymInt) and isinstance(value.size, Dynamic):
            self._symints.setdefault(value.size, value)
        elif isinstance(value, Tensor):
            for axis, size in enumerate(value.shape):
                if isinstance(size, Dynamic):
                    self._axes.setdefault(size, (value, axis))

    def at_run_time(self, arg: Any) -> Any:
        """Returns an argument with each dynamic size replaced by the SymInt that holds it."""
        if isinstance(arg, list):
            return [self.at_run_time(item) for item in arg]
        if not isinstance(arg, Dynamic):
            return arg
        require(self.knows(arg), f"the size {arg.formula} cannot be computed inside the delegate")
        require(abs(bound(arg)) <= _INT32_MAX, "a size does not fit 32 bits")
        if arg not in self._symints:
            measure = KERNELS[SYM_SIZE]
            self._append(measure, measure.bind(*self._axes[arg]), [SymInt(arg)])
        return self._symints[arg]

    def _checked_call(
        self,
        kernel: Kernel,
        given: tuple[Any, ...],
        dtype: torch.dtype | None = None,
        into: State | None = None,
    ) -> Call:
        args = {
            name: self._supported_argument(arg, kernel.parameters[name])
            for name, arg in kernel.bind(*given).items()
        }
        shapes = kernel.infer(args)
        dtype = dtype or kernel.result_dtypes(args)[0]
        dtypes = chain([dtype], kernel.other_result_dtypes, repeat(dtype))
        results = [into] if into else [Tensor(shape, dtype=next(dtypes)) for shape in shapes]
        require(all(size > 0 for result in results for size in result.bounds), "a tensor is empty")
        if not kernel.supported_layouts(args, results, self.target):
            tensors = (*(x for _, x in kernel.operands(args)), *results[:1])
            sizes = " and ".join(dict.fromkeys(str(list(x.bounds)) for x in tensors))
            raise Refusal(f"{sizes}: of too high a rank for the storage that {kernel.name} takes")
        return self._append(kernel, args, [*results])

    def _supported_argument(self, arg: Any, parameter: Parameter) -> Any:
        """Casts a weight to a dtype that the GPU has, unless the parameter takes the weight's own."""
        if isinstance(arg, list):
            return [self._supported_argument(item, parameter) for item in arg]
        if not isinstance(arg, Weight):
            return arg
        if arg.dtype == parameter.dtype:
            return arg
        if parameter.may_be_fp16 and arg.dtype == torch.float16:
            if Feature.FLOAT16 in self.target.features:
                return arg
            self.notes.append("the target lacks 16-bit floats, so its weight is stored in float32")
            return self.cast(arg, torch.float32)
        return self.cast(arg, self.gpu_dtype(arg.dtype))

    def _append(self, kernel: Kernel, args: dict[str, Any], results: list[Tensor | SymInt]) -> Call:
        args = {name: self.at_run_time(arg) for name, arg in args.items()}
        call = kernel.call(args, results, self.debug_handles)
        self.adopt(call)
        return call

    def _forget_users(self, state: State) -> None:
        """Stops the reuse of calls that read this state, since it has been overwritten."""
        self._producers = {x: call for x, call in self._producers.items() if state not in call.reads()}
        self._results = {key: x for key, x in self._results.items() if x in self._producers}


def _cast_constant(term: Weight | float, dtype: torch.dtype) -> Weight:
    if isinstance(term, Weight):
        if term.dtype == torch.int64 and term.is_known:
            _require_fits(term.read(), dtype)
        return term.to(dtype)
    number = torch.tensor(term, dtype=torch.float64 if isinstance(term, float) else torch.int64)
    _require_fits(number, dtype)
    return Weight.of(number.to(dtype))


def _require_fits(values: torch.Tensor, dtype: torch.dtype) -> None:
    if (values.dtype, dtype) == (torch.int64, torch.int32):
        require(values.equal(values.int().long()), "a value does not fit 32 bits: set downcast_64_bit=False")
