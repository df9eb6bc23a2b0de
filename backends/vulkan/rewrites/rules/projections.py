"""Fuses a decoder's projections. For one token each call does so little that the number of calls matters."""

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.kv_cache import UPDATE_CACHE
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.movement import SLICE, VIEW
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, LINEAR_INT8
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import concatenate_weights
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require

_HEAD_AXIS = 2


@register(Stage.FUSE_PROJECTIONS, order=10)
class FuseProjections(Rule):
    """Computes queries, keys and values with one matmul, splits its result into heads, and slices that.

    The root is the first of the projections.
    """

    root_kernels = (LINEAR, LINEAR_INT4, LINEAR_INT8)
    # More outputs never take a matmul out of the work groups that are reliable.
    supports = Support.DYNAMIC_SIZES | Support.QUANTIZED_WEIGHTS | Support.NEW_LAYER_SHAPES
    is_cost_guided = False
    is_in_place = True

    def prepare(self) -> None:
        self._is_decoder = self.graph.has_kernel(UPDATE_CACHE)

    def pattern(self) -> None:
        require(self._is_decoder, "the graph has no KV cache")
        require(isinstance(self.root.args["x"], Tensor), "the input is a constant")
        signature = self._signature(self.root)
        require(signature, "the result is not split into heads")
        layer_of_view = {
            self.graph.users(layer.result)[0]: layer
            for layer in self.graph.users(self.root.args["x"])
            if layer.name == self.root.name and self._signature(layer) == signature
        }
        self.views = self.graph.in_graph_order(layer_of_view)
        self.layers = [layer_of_view[view] for view in self.views]

    def check(self) -> None:
        require(len(self.layers) >= 3, "there are too few projections")

    def rewrite(self, draft: Draft) -> Replacements:
        draft.attribute_to(*self.layers)
        projected = draft.like(self.layers[0], **self._concatenated_weights())

        first_view = self.views[0]
        *leading, _, head_size = first_view.result.shape
        total_heads = sum(view.result.bounds[_HEAD_AXIS] for view in self.views)
        draft.attribute_to(first_view)
        sizes = [*first_view.args["sizes"][:_HEAD_AXIS], total_heads, head_size]
        all_heads = draft.like(first_view, x=projected, sizes=sizes)
        all_heads.shape = (*leading, total_heads, head_size)

        replacements: dict[Tensor, Operand] = {}
        start = 0
        for view in self.views:
            end = start + view.result.bounds[_HEAD_AXIS]
            draft.attribute_to(view)
            replacements[view.result] = draft.call(SLICE, all_heads, _HEAD_AXIS, start, end, 1)
            start = end
        return replacements

    def _signature(self, layer: Call) -> tuple[object, ...] | None:
        """Returns what fused layers must have in common, or None if the result is not split into heads."""
        if not self.graph.has_one_user(layer.result):
            return None
        (user,) = self.graph.users(layer.result)
        if not _splits_into_heads(user):
            return None
        settings = (arg.dtype if isinstance(arg, Operand) else arg for arg in layer.args.values())
        return (*settings, user.result.shape[-1])

    def _concatenated_weights(self) -> dict[str, Weight]:
        weights = {}
        for name, arg in self.root.args.items():
            if isinstance(arg, Weight):
                # The scales of an int4 weight have their outputs last.
                output_axis = -1 if name == "scales" else 0
                weights[name] = concatenate_weights([layer.args[name] for layer in self.layers], output_axis)
        return weights


def _splits_into_heads(call: Call) -> bool:
    """Says whether the call views (batch, positions, width) as (batch, positions, heads, head size)."""
    if call.name != VIEW or not all(isinstance(size, int) for size in call.args["sizes"]):
        return False
    x = call.args["x"]
    return x.rank == 3 and call.result.rank == 4 and x.shape[:2] == call.result.shape[:2]
