"""Computes attention one head at a time, which halves the copies around it and keeps one head's scores."""

import math

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.matmul import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, PERMUTE, SPLIT, VIEW
from ptekit.backends.vulkan.ops.movement import view, with_rank
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import (
    HEADS_FIRST,
    are_siblings,
    concatenate_outputs,
    select_from_weight,
)
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require

_MULTIPLY = "aten.mul.Tensor"
_DIVIDE = "aten.div.Tensor"
_WHERE = "aten.where.self"
_LAST_AXIS = 3


@register(Stage.PER_HEAD_ATTENTION, order=10)
class FoldQueryScale(Rule):
    """Moves a scale that the model applies to its queries into attention's own `scale`."""

    root_kernels = (ATTENTION,)

    def pattern(self) -> None:
        self.step = self.graph.sole_producer(self.root.args["query"], _MULTIPLY, _DIVIDE)

    def check(self) -> None:
        constant = self.step.args["right"]
        require(isinstance(constant, Weight) and constant.rank == 0, "the scale is no constant scalar")
        number = float(constant.read())
        require(0 < number < math.inf, "the scale is not positive and finite")
        self.factor = number if self.step.name == _MULTIPLY else 1 / number

    def rewrite(self, draft: Draft) -> Replacements:
        scale = self.root.args["scale"] * self.factor
        return {self.root.result: draft.like(self.root, query=self.step.args["left"], scale=scale)}


@register(Stage.PER_HEAD_ATTENTION, order=20)
class AttendPerHead(Rule):
    """Replaces the views and permutes around attention with a split of the projections and a concatenation.

    The root is the view that puts the heads side by side again.
    """

    root_kernels = (VIEW,)
    supports = Support.QUANTIZED_WEIGHTS

    def pattern(self) -> None:
        producer = self.graph.sole_producer(self._before_permute(self.root.args["x"]), ATTENTION, _WHERE)
        # A `where` after attention zeroes the rows that the mask hides completely.
        self.zeroing = producer if producer.name == _WHERE else None
        self.attention = (
            self.graph.sole_producer(producer.args["left"], ATTENTION) if self.zeroing else producer
        )
        self.batch, self.heads, _, self.head_size = producer.result.bounds
        self.projections = [self._projection(self.attention.args[name]) for name in ("query", "key", "value")]

    def check(self) -> None:
        require(self.batch == 1, "a linear layer on four axes takes only one matrix")
        require(self.heads > 1, "there is only one head")
        if self.zeroing:
            operands = (self.zeroing.args["condition"], self.zeroing.args["right"])
            require(all(x.size(-3) == 1 for x in operands), "the zeroed rows differ by head")
        for layer in self.projections:
            require(layer.args["weight"].shape[0] == self.heads * self.head_size, "a row holds other heads")
            require(math.prod(layer.args["x"].shape[:-2]) == 1, "the rows are in batches")
        mask = self.attention.args["bias"]
        require(not isinstance(mask, Tensor) or mask.shape[1] == 1, "each head's mask would be a copy")

    def rewrite(self, draft: Draft) -> Replacements:
        heads_of: dict[Call, list[Tensor]] = {}
        for layer in self.projections:
            if layer not in heads_of:
                heads_of |= self._project_to_heads(draft, layer)

        results: list[Operand] = []
        for head in range(self.heads):
            query, key, value = (heads_of[layer][head] for layer in self.projections)
            draft.attribute_to(self.attention)
            result = draft.like(self.attention, query=query, key=key, value=value, bias=self._mask_of(head))
            if self.zeroing:
                draft.attribute_to(self.zeroing)
                result = draft.like(self.zeroing, left=result)
            results.append(result)

        draft.attribute_to(self.root)
        concatenated = draft.call(CAT, results, _LAST_AXIS)
        return {self.root.result: view(draft, concatenated, self.root.result.shape)}

    def _before_permute(self, x: Operand) -> Tensor:
        permute = self.graph.sole_producer(x, PERMUTE)
        require(permute.args["axes"] == HEADS_FIRST, "it is another permute")
        return permute.args["x"]

    def _projection(self, heads: Operand) -> Call:
        """Returns the linear layer whose result a view and a permute turn into these heads."""
        split_into_heads = self.graph.sole_producer(self._before_permute(heads), VIEW)
        return self.graph.sole_producer(split_into_heads.args["x"], LINEAR)

    def _project_to_heads(self, draft: Draft, layer: Call) -> dict[Call, list[Tensor]]:
        """Computes a projection and its siblings with one layer, and returns the heads of each of them."""
        untied = (other for other in self.projections if not self.graph.has_tied_weight(other))
        siblings = [other for other in untied if are_siblings([layer, other])]
        if layer not in siblings:
            siblings = [layer]
        weights = concatenate_outputs(siblings) if len(siblings) > 1 else {}

        draft.attribute_to(*siblings)
        projected = draft.like(siblings[0], x=with_rank(draft, layer.args["x"], 4), **weights)
        sizes = [self.head_size] * self.heads * len(siblings)
        parts = draft.call_for_all(SPLIT, projected, sizes, _LAST_AXIS)
        starts = range(0, len(parts), self.heads)
        return {
            sibling: parts[start : start + self.heads]
            for sibling, start in zip(siblings, starts, strict=True)
        }

    def _mask_of(self, head: int) -> Operand | None:
        mask = self.attention.args["bias"]
        if mask is None or mask.shape[1] == 1:
            return mask
        return select_from_weight(mask, 1, [head])
