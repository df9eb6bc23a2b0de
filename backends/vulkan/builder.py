"""Appends calls to a typed graph, refusing any that the runtime would get wrong."""

from collections.abc import Sequence
from typing import Any

import torch

from ptekit.backends.vulkan.graph import Call, Constant, Graph, Operand, SymInt, Tensor, identity
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.pointwise import CONVERT
from ptekit.backends.vulkan.kernels.sizes import MEASURE
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, bound
from ptekit.exir_ext.verdict import Refusal, require

_INT32_MAX = 2**31 - 1


class Builder:
    """What a rule in `ops/` writes to. Rules pass sizes as plain values; this finds them at run time."""

    def __init__(self, options: VulkanOptions) -> None:
        self.options = options
        self.graph = Graph()
        self.approximations: list[str] = []
        # About the node being lowered. `result` and `dtype` are PyTorch's for it, or for its first result.
        self.node: torch.fx.Node
        self.result: Shape = ()
        self.dtype = torch.float32
        self.debug_handles: tuple[int, ...] = ()
        self._producers: dict[Tensor, Call] = {}
        self._symints: dict[Dynamic, SymInt] = {}
        self._axes: dict[Dynamic, tuple[Tensor, int]] = {}
        self._constants: dict[Any, Constant] = {}
        self._results: dict[Any, Tensor] = {}

    def add_input(self, value: Tensor | SymInt) -> None:
        self.graph.inputs.append(value)
        self.learn_sizes(value)

    def call(self, name: str, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Calls a kernel, and returns its first result. A call that was made before is not repeated."""
        key = (name, dtype, identity([*args]))
        if key not in self._results:
            self._results[key] = self._call(name, [self._narrowed(arg) for arg in args], dtype)
        return self._results[key]

    def _call(self, name: str, args: list[Any], dtype: torch.dtype | None) -> Tensor:
        kernel = KERNELS[name]
        inferred = kernel.infer(args)
        shapes = inferred if isinstance(inferred, list) else [inferred]
        results = [Tensor(shape, dtype=dtype or kernel.result_dtypes(args)[0]) for shape in shapes]
        require(all(size > 0 for result in results for size in result.bounds), "a tensor is empty")
        if not kernel.options(args, results, self.options.texture_limits):
            sizes = " and ".join(
                dict.fromkeys(str(list(x.bounds)) for x in (*kernel.operands(args), results[0]))
            )
            raise Refusal(f"{sizes}: too large, or of too high a rank, for the storage that {name} takes")
        self._producers[results[0]] = self._append(name, args, [*results])
        return results[0]

    def compute_size(self, name: str, left: Any, right: Any, size: Dynamic) -> None:
        """Makes `size`, which is `left name right`, known at run time."""
        require(abs(size.bound) <= _INT32_MAX, "a size does not fit 32 bits")
        KERNELS[name].infer([left, right])
        if not self.knows(size):
            self._append(name, (left, right), [SymInt(size)])

    def cast(self, term: Operand | float, dtype: torch.dtype) -> Operand:
        """A tensor, a constant or a number as an operand of this dtype."""
        if isinstance(term, Tensor):
            if term.dtype == dtype:
                return term
            if dtype == torch.bool:
                return self.call("aten.ne.Scalar", term, 0)
            return self.call(CONVERT, term, *[None] * 6, dtype=dtype)
        if isinstance(term, Constant) and term.dtype == dtype:
            return term
        require(isinstance(term, Constant | int | float), "a size cannot be an operand")
        if (key := (identity(term), dtype)) not in self._constants:
            wide = torch.float64 if isinstance(term, float) else torch.int64
            data = term.data if isinstance(term, Constant) else torch.tensor(term, dtype=wide)
            if dtype == torch.int32 and data.dtype == torch.int64 and not data.is_meta:
                require(
                    data.equal(data.int().long()), "a value does not fit 32 bits: set downcast_64_bit=False"
                )
            self._constants[key] = Constant(data.to(dtype))
        return self._constants[key]

    def reshaped(self, constant: Constant, shape: tuple[int, ...]) -> Constant:
        """The same object each time, so that calls which read it are recognised as repeats."""
        if (constant, shape) not in self._constants:
            self._constants[constant, shape] = Constant(constant.data.reshape(shape))
        return self._constants[constant, shape]

    def gpu_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.int64:
            require(self.options.downcast_64_bit, "it has an int64 tensor, and downcast_64_bit is off")
            return torch.int32
        require(dtype in (torch.float32, torch.int32, torch.bool), f"tensors of {dtype} are not lowered")
        return dtype

    def approximate(self, description: str) -> None:
        self.approximations.append(description)

    def source(self, x: Operand, name: str) -> list[Any] | None:
        """The arguments of the call that made `x`, if it called this kernel."""
        call = self._producers.get(x) if isinstance(x, Tensor) else None
        return call.args if call and call.name == name else None

    def knows(self, size: int | Dynamic) -> bool:
        return isinstance(size, int) or size in self._symints or size in self._axes

    def learn_sizes(self, value: Tensor | SymInt) -> None:
        if isinstance(value, SymInt) and isinstance(value.size, Dynamic):
            self._symints.setdefault(value.size, value)
        elif isinstance(value, Tensor):
            for axis, size in enumerate(value.shape):
                if isinstance(size, Dynamic):
                    self._axes.setdefault(size, (value, axis))

    def at_run_time(self, arg: Any) -> Any:
        """An argument with each dynamic size replaced by the value that holds it."""
        if isinstance(arg, list):
            return [self.at_run_time(item) for item in arg]
        if not isinstance(arg, Dynamic):
            return arg
        require(self.knows(arg), f"the size {arg.formula} cannot be worked out on the GPU's side")
        require(abs(bound(arg)) <= _INT32_MAX, "a size does not fit 32 bits")
        if arg not in self._symints:
            self._append(MEASURE, self._axes[arg], [SymInt(arg)])
        return self._symints[arg]

    def _narrowed(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return [self._narrowed(item) for item in arg]
        return self.cast(arg, self.gpu_dtype(arg.dtype)) if isinstance(arg, Constant) else arg

    def _append(self, name: str, args: Sequence[Any], results: list[Tensor | SymInt]) -> Call:
        call = Call(name, self.at_run_time(list(args)), results, self.debug_handles)
        self.graph.calls.append(call)
        for result in results:
            self.learn_sizes(result)
        return call
