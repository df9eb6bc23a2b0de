"""Keeps bools out of buffers, where they need 8-bit storage. Ones and zeros stand in for them there."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Layout, Operand, Tensor
from ptekit.backends.vulkan.ir.graph import drop_unused_calls, substituted
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.pointwise import CONVERT
from ptekit.backends.vulkan.kernels.sizes import MEASURE
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.logic import as_flags, as_numbers
from ptekit.backends.vulkan.ops.movement import broadcast, view, with_rank
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature, Target
from ptekit.exir_ext.graph.sizes import Shape, product


def keep_masks_in_textures(graph: Graph, target: Target, *, may_cross: bool = True) -> None:
    """If masks do not cross the graph's boundary, as in a trial of one node, stand-ins do."""
    if Feature.BYTE_STORAGE in target.features or not any(
        _needs_a_buffer(call, target) for call in graph.calls
    ):
        return
    rebuilt = _Rebuilder(target)
    for value in graph.inputs:
        rebuilt.learn_sizes(value)
        if isinstance(value, Tensor) and value.dtype == torch.bool and not may_cross:
            rebuilt.stand_ins[value] = Tensor(value.shape)
    for call in graph.calls:
        rebuilt.replay(call)
    graph.calls, graph.outputs = rebuilt.graph.calls, substituted(graph.outputs, rebuilt.values)
    if not may_cross:
        graph.outputs = substituted(graph.outputs, rebuilt.stand_ins)
    drop_unused_calls(graph)


def _needs_a_buffer(call: Call, target: Target) -> bool:
    """What works element by element is left to be split, however long its masks are."""
    masks = [x for x in (*call.reads(), *call.results) if isinstance(x, Operand) and x.dtype == torch.bool]
    if not masks or not call.tensor_results or call.written_state():
        return False
    kernel = KERNELS[call.name]
    options = kernel.takes(call.args, call.tensor_results, target)
    if all(Layout.BUFFER in option for option in options):
        return True
    return not kernel.is_pointwise and not kernel.fits(call.args, call.tensor_results, target)


class _Rebuilder(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__(VulkanOptions(), target)
        self.values: dict[Any, Any] = {}
        # By mask. One that nothing else reads is dropped afterwards.
        self.stand_ins: dict[Operand, Operand] = {}

    def replay(self, call: Call) -> None:
        self.debug_handles = call.debug_handles
        args = {name: substituted(arg, self.values) for name, arg in call.args.items()}
        if call.name == MEASURE:
            args["x"] = self.stand_ins.get(args["x"], args["x"])
        if not _needs_a_buffer(call, self.target):
            self.adopt(replace(call, args=args))
            return
        old = call.tensor_results[0]
        if call.name == CONVERT:
            new = self.cast(self._numbers(args["x"]), old.dtype)
        elif KERNELS[call.name].is_pointwise:
            new = self._on_four_axes(call.name, args, old.shape)
        else:
            new = self.call(call.name, *(args | {"x": self._numbers(args["x"])}).values())
        new.shape = old.shape
        if isinstance(new, Tensor):
            self.learn_sizes(new)
        self.values[old] = self.cast(new, old.dtype)
        self.stand_ins[self.values[old]] = new

    def _numbers(self, mask: Operand) -> Operand:
        return self.stand_ins.get(mask) or as_numbers(self, mask)

    def _on_four_axes(self, name: str, args: dict[str, Any], shape: Shape) -> Operand:
        """The leading axes become one. A result that is a mask is given as numbers."""

        def folded(arg: Any) -> Any:
            if not isinstance(arg, Operand) or (arg.rank <= 3 and name != "aten.where.self"):
                return arg
            x = with_rank(self, self._numbers(arg) if arg.dtype == torch.bool else arg, len(shape))
            if product(x.shape[:-3]) != 1:
                x = broadcast(self, x, (*shape[:-3], *x.shape[-3:]))
            x = view(self, x, (product(x.shape[:-3]), *x.shape[-3:]))
            return as_flags(self, x) if arg.dtype == torch.bool else x

        result = self.call(name, *map(folded, args.values()))
        return view(self, as_numbers(self, result) if result.dtype == torch.bool else result, shape)
