"""Appends calls to a typed graph, refusing any that the runtime would get wrong."""

from typing import Any

import torch

from ptekit.backends.vulkan.graph import Call, Constant, Graph, Operand, SymInt, Tensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, bound
from ptekit.exir_ext.verdict import require

_INT32_MAX = 2**31 - 1


class Builder:
    """What a rule in `ops/` writes to. Rules pass sizes as plain values; this finds them at run time."""

    def __init__(self, options: VulkanOptions) -> None:
        self.options = options
        self.graph = Graph()
        self.approximations: list[str] = []
        # About the node being lowered. `result` is PyTorch's shape for it, or for its first result.
        self.node: torch.fx.Node
        self.result: Shape = ()
        self.debug_handles: tuple[int, ...] = ()
        self._producers: dict[Tensor, Call] = {}
        self._symints: dict[Dynamic, SymInt] = {}
        self._axes: dict[Dynamic, tuple[Tensor, int]] = {}
        self._scalars: dict[str, Constant] = {}

    def add_input(self, value: Tensor | SymInt) -> None:
        self.graph.inputs.append(value)
        self.learn_sizes(value)

    def call(self, name: str, *args: Any) -> Tensor:
        """Calls a kernel, and returns its first result."""
        kernel = KERNELS[name]
        inferred = kernel.infer(args)
        results = [Tensor(shape) for shape in (inferred if isinstance(inferred, list) else [inferred])]
        require(all(size > 0 for result in results for size in result.bounds), "a tensor is empty")
        for arg in args:
            if isinstance(arg, Constant):
                require(
                    arg.data.dtype == torch.float32,
                    f"only float32 is lowered, and a weight is {arg.data.dtype}",
                )
        if not kernel.options(args, results, self.options.texture_limits):
            shapes = " and ".join(
                dict.fromkeys(str(list(x.bounds)) for x in (*kernel.operands(args), results[0]))
            )
            require(False, f"{shapes}: too large, or of too high a rank, for the storage that {name} takes")
        self._producers[results[0]] = self._append(name, args, [*results])
        return results[0]

    def compute_size(self, name: str, left: Any, right: Any, size: Dynamic) -> None:
        """Makes `size`, which is `left name right`, known at run time."""
        require(abs(size.bound) <= _INT32_MAX, "a size does not fit 32 bits")
        KERNELS[name].infer([left, right])
        if not self.knows(size):
            self._append(name, (left, right), [SymInt(size)])

    def operand(self, term: Operand | float) -> Operand:
        """A tensor, a constant or a number, in float32, as PyTorch promotes it for a float32 result."""
        if isinstance(term, Tensor):
            return term
        if isinstance(term, Constant):
            return term if term.data.dtype == torch.float32 else Constant(term.data.float())
        require(isinstance(term, int | float), "a size cannot be an operand")
        return self._scalar(term)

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
            self._append("sym_size.int", self._axes[arg], [SymInt(arg)])
        return self._symints[arg]

    def _scalar(self, value: float) -> Constant:
        # By text, since -0.0 equals 0.0 and NaN equals nothing.
        if (key := repr(float(value))) not in self._scalars:
            self._scalars[key] = Constant(torch.tensor(float(value), dtype=torch.float64).float())
        return self._scalars[key]

    def _append(self, name: str, args: tuple[Any, ...], results: list[Tensor | SymInt]) -> Call:
        call = Call(name, self.at_run_time(list(args)), results, self.debug_handles)
        self.graph.calls.append(call)
        for result in results:
            self.learn_sizes(result)
        return call
