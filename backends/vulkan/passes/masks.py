"""Keeps bools out of buffers, where they need 8-bit storage. Masks become float ones and zeros there."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Layout, Operand, Tensor
from ptekit.backends.vulkan.ir.graph import drop_unused_calls, substituted, substituted_args
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.pointwise import CONVERT
from ptekit.backends.vulkan.kernels.sizes import SYM_SIZE
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.logic import floats_to_mask, mask_to_floats
from ptekit.backends.vulkan.ops.movement import broadcast, view, with_rank
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature, Target
from ptekit.exir_ext.graph.sizes import Shape, product


def keep_masks_in_textures(graph: Graph, target: Target, *, may_cross: bool = True) -> None:
    """Replaces the calls that would put a mask in a buffer, unless the target has 8-bit storage.

    Without `may_cross`, the graph's input and output masks become floats too. That suits the trial of a
    single node, whose masks would not really cross the delegate's boundary.
    """
    if Feature.BYTE_STORAGE in target.features:
        return
    if not any(_puts_mask_in_buffer(call, target) for call in graph.calls):
        return
    builder = _MaskBuilder(target)
    for value in graph.inputs:
        builder.learn_sizes(value)
        if isinstance(value, Tensor) and value.dtype == torch.bool and not may_cross:
            builder.float_masks[value] = Tensor(value.shape)
    for call in graph.calls:
        builder.replay(call)
    graph.calls = builder.graph.calls
    graph.outputs = substituted(graph.outputs, builder.replacements)
    if not may_cross:
        graph.outputs = substituted(graph.outputs, builder.float_masks)
    drop_unused_calls(graph)


def _puts_mask_in_buffer(call: Call, target: Target) -> bool:
    values = (*call.reads(), *call.results)
    has_mask = any(isinstance(x, Operand) and x.dtype == torch.bool for x in values)
    if not has_mask or not call.tensor_results or call.written_state():
        return False
    kernel = KERNELS[call.name]
    options = kernel.supported_layouts(call.args, call.tensor_results, target)
    if all(Layout.BUFFER in option for option in options):
        return True
    # A pointwise call can be split into textures, however long its masks are.
    return not kernel.is_pointwise and not kernel.fits(call.args, call.tensor_results, target)


class _MaskBuilder(Builder):
    """Rebuilds a graph, and computes on floats wherever a mask would be in a buffer."""

    def __init__(self, target: Target) -> None:
        super().__init__(VulkanOptions(), target)
        # The new tensor for each old tensor whose call has been replaced.
        self.replacements: dict[Operand, Operand] = {}
        # The ones and zeros that equal each mask. A mask that no call reads any more is dropped afterwards.
        self.float_masks: dict[Operand, Operand] = {}

    def replay(self, call: Call) -> None:
        self.debug_handles = call.debug_handles
        args = substituted_args(call, self.replacements)
        if call.name == SYM_SIZE:
            args["x"] = self.float_masks.get(args["x"], args["x"])
        if not _puts_mask_in_buffer(call, self.target):
            self.adopt(replace(call, args=args))
            return
        old = call.result
        if call.name == CONVERT:
            new = self.cast(self._as_floats(args["x"]), old.dtype)
        elif KERNELS[call.name].is_pointwise:
            new = self._call_on_four_axes(call.name, args, old.shape)
        else:
            args["x"] = self._as_floats(args["x"])
            new = self.call(call.name, *args.values())
        new.shape = old.shape
        if isinstance(new, Tensor):
            self.learn_sizes(new)
        replacement = self.cast(new, old.dtype)
        self.replacements[old] = replacement
        self.float_masks[replacement] = new

    def _as_floats(self, mask: Operand) -> Operand:
        return self.float_masks.get(mask) or mask_to_floats(self, mask)

    def _call_on_four_axes(self, name: str, args: dict[str, Any], shape: Shape) -> Operand:
        """Makes a pointwise call with its leading axes merged into one. It returns a mask as floats."""

        def on_four_axes(arg: Any) -> Any:
            if not isinstance(arg, Operand) or (arg.rank <= 3 and name != "aten.where.self"):
                return arg
            is_mask = arg.dtype == torch.bool
            x = with_rank(self, self._as_floats(arg) if is_mask else arg, len(shape))
            if product(x.shape[:-3]) != 1:
                x = broadcast(self, x, (*shape[:-3], *x.shape[-3:]))
            x = view(self, x, (product(x.shape[:-3]), *x.shape[-3:]))
            return floats_to_mask(self, x) if is_mask else x

        result: Operand = self.call(name, *map(on_four_axes, args.values()))
        if result.dtype == torch.bool:
            result = mask_to_floats(self, result)
        return view(self, result, shape)
