"""Splits a fused projection into heads once, and slices the queries, keys and values out afterwards."""

from ptekit.backends.vulkan.ir import Tensor
from ptekit.backends.vulkan.kernels.movement import PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import HEADS_FIRST
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require


@register(Stage.MERGE_HEAD_SPLITS, order=10)
class SliceAfterPermuting(Rule):
    """Replaces `permute(view(slice(x)))` with `slice(permute(view(x)))`.

    One match saves nothing, but all the slices of `x` share the new view and permute.
    """

    root_kernels = (PERMUTE,)
    supports = Support.DYNAMIC_SIZES | Support.OVERSIZED_CALLS
    is_cost_guided = False
    is_in_place = True

    def prepare(self) -> None:
        # The uses that each sliced tensor had before any of its slices was rewritten.
        self._initial_uses: dict[Tensor, int] = {}

    def pattern(self) -> None:
        require(self.root.args["axes"] == HEADS_FIRST, "it is another permute")
        self.view = self.graph.sole_producer(self.root.args["x"], VIEW)
        self.slice = self.graph.sole_producer(self.view.args["x"], SLICE)
        self.whole = self.slice.args["x"]

    def check(self) -> None:
        require(isinstance(self.whole, Tensor) and self.whole.rank == 3, "it slices no batch of rows")
        require(self.slice.args["axis"] == 2 and self.slice.args["step"] == 1, "it is another slice")
        start = self.slice.args["start"]
        end = self.slice.args["end"]
        width = self.whole.shape[2]
        head_size = self.view.result.shape[3]
        numbers = (start, end, width, head_size)
        require(all(isinstance(number, int) and number >= 0 for number in numbers), "a width is dynamic")
        require(self.whole.shape[:2] == self.view.result.shape[:2], "the view regroups the rows")
        require(width % head_size == 0 and start % head_size == 0, "the slice cuts through a head")
        uses = self._initial_uses.setdefault(self.whole, self.graph.count_uses(self.whole))
        require(uses > 1 and uses * (end - start) == width, "the tensor is not cut into equal parts")

    def rewrite(self, draft: Draft) -> Replacements:
        *leading, heads, head_size = self.view.result.shape
        total_heads = self.whole.shape[2] // head_size
        first_head = self.slice.args["start"] // head_size

        draft.attribute_to(self.view)
        sizes = [*self.view.args["sizes"][:2], total_heads, head_size]
        all_heads = draft.like(self.view, x=self.whole, sizes=sizes)
        all_heads.shape = (*leading, total_heads, head_size)
        draft.attribute_to(self.root)
        permuted = draft.like(self.root, x=all_heads)
        draft.attribute_to(self.slice, self.view, self.root)
        sliced = draft.like(self.slice, x=permuted, axis=1, start=first_head, end=first_head + heads)
        return {self.root.result: sliced}
