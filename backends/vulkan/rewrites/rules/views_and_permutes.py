"""Merges and cancels views and permutes. On the GPU, each of them is a copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ptekit.backends.vulkan.ir import Call, Operand, Tensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.movement import PERMUTE, VIEW
from ptekit.backends.vulkan.kernels.reduction import LAYER_NORM, RMS_NORM
from ptekit.backends.vulkan.ops.movement import permute, view, with_rank
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require

_ROW_WISE = (LINEAR, LAYER_NORM, RMS_NORM)


@register(Stage.CANCEL_VIEWS, order=10)
class LowerRankOfPermute(Rule):
    """Makes a permute fit a texture, by dropping axes of size 1 and merging axes that move together."""

    root_kernels = (PERMUTE,)

    def pattern(self) -> None:
        self.x = self.root.args["x"]
        require(self.x.rank > self.target.texture_rank, "it fits a texture already")
        long_axes = [axis for axis in range(self.x.rank) if self.x.shape[axis] > 1]
        # Each run is a list of the operand's axes that stay adjacent. The runs are in the result's order.
        self.runs: list[list[int]] = []
        for axis in self.root.args["axes"]:
            if axis not in long_axes:
                continue
            if self.runs and long_axes.index(axis) == long_axes.index(self.runs[-1][-1]) + 1:
                self.runs[-1].append(axis)
            else:
                self.runs.append([axis])

    def check(self) -> None:
        require(len(self.runs) <= self.target.texture_rank, "it still needs too many axes")

    def rewrite(self, draft: Draft) -> Replacements:
        operand_runs = sorted(self.runs)
        merged_shape = tuple(prod(self.x.shape[axis] for axis in run) for run in operand_runs)
        draft.attribute_to(self.root)
        merged = view(draft, self.x, merged_shape)
        permuted = permute(draft, merged, [operand_runs.index(run) for run in self.runs])

        result = self.root.result
        users = self.graph.users(result)
        views = [user for user in users if user.name == VIEW and self.graph.can_rewrite(user)]
        replacements = {user.result: _repeat_on(draft, user, permuted) for user in views}
        if len(views) < len(users) or self.graph.is_output(result):
            replacements[result] = view(draft, permuted, result.shape)
        return replacements


@register(Stage.CANCEL_VIEWS, order=20)
class MergeConsecutiveCopies(Rule):
    """Merges two views in a row, or two permutes, as other rules leave them."""

    root_kernels = (VIEW, PERMUTE)

    def pattern(self) -> None:
        self.graph.sole_producer(self.root.args["x"], self.root.name)

    def rewrite(self, draft: Draft) -> Replacements:
        return {self.root.result: _repeat_on(draft, self.root, self.root.args["x"])}


@register(Stage.CANCEL_VIEWS, order=20)
class HoistSqueezeOverPermute(Rule):
    """Moves a view that only adds or drops axes of size 1 ahead of a permute, to merge with a view there."""

    root_kernels = (VIEW,)

    def pattern(self) -> None:
        self.permute = self.graph.sole_producer(self.root.args["x"], PERMUTE)
        self.x = self.permute.args["x"]
        self.shape = self.root.result.shape
        # Both lists have the axes of a size above 1, in the order in which the result has them.
        self.operand_axes = [axis for axis in self.permute.args["axes"] if self.x.shape[axis] != 1]
        self.result_axes = [axis for axis, size in enumerate(self.shape) if size != 1]

    def check(self) -> None:
        sizes_before = [self.x.shape[axis] for axis in self.operand_axes]
        sizes_after = [self.shape[axis] for axis in self.result_axes]
        require(sizes_before == sizes_after, "the view changes other axes too")

    def rewrite(self, draft: Draft) -> Replacements:
        # The axes of size 1 stay where they are, and the others are permuted as before.
        axes = list(range(len(self.shape)))
        for result_axis, operand_axis in zip(self.result_axes, self.operand_axes, strict=True):
            axes[result_axis] = self.result_axes[sorted(self.operand_axes).index(operand_axis)]
        unpermuted_shape = tuple(self.shape[axes.index(axis)] for axis in range(len(axes)))
        draft.attribute_to(self.permute, self.root)
        return {self.root.result: permute(draft, view(draft, self.x, unpermuted_shape), axes)}


@dataclass(frozen=True)
class _Reshape:
    """A view that reshapes the leading axes of a tensor, and keeps its last `kept` axes, of any sizes."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    kept: int

    @classmethod
    def of(cls, call: Call) -> "_Reshape":
        before = call.args["x"].bounds
        after = call.result.bounds
        kept = 0
        while before and after and before[-1] == after[-1]:
            before = before[:-1]
            after = after[:-1]
            kept += 1
        return cls(before, after, kept)

    @property
    def keeps_rows(self) -> bool:
        return self.kept > 0

    def inverse(self) -> "_Reshape":
        return _Reshape(self.after, self.before, self.kept)

    def applies_to(self, x: Operand) -> bool:
        return x.rank >= self.kept and x.shape[: x.rank - self.kept] == self.before

    def applies_to_broadcast(self, x: Operand) -> bool:
        """Says whether the reshape can be applied to an operand that may be broadcast."""
        shape = (1,) * (len(self.before) + self.kept - x.rank) + x.bounds
        leading = shape[: len(shape) - self.kept]
        return prod(leading) == 1 or leading == self.before

    def apply(self, draft: Draft, x: Operand) -> Operand:
        if x.rank <= self.kept and not self.applies_to(x):
            return x
        split = x.rank - self.kept
        is_broadcast = prod(x.bounds[:split]) == 1
        leading = (1,) * len(self.after) if is_broadcast else self.after
        return view(draft, x, (*leading, *x.bounds[split:]))


@dataclass(frozen=True)
class _Permutation:
    """A permute, with the same methods as `_Reshape`."""

    axes: tuple[int, ...]

    @property
    def keeps_rows(self) -> bool:
        return self.axes[-1] == len(self.axes) - 1

    def inverse(self) -> "_Permutation":
        return _Permutation(tuple(map(self.axes.index, range(len(self.axes)))))

    def applies_to(self, x: Operand) -> bool:
        return x.rank == len(self.axes)

    def applies_to_broadcast(self, x: Operand) -> bool:
        return x.rank <= len(self.axes)

    def apply(self, draft: Draft, x: Operand) -> Operand:
        if x.rank == 0:
            return x
        return permute(draft, with_rank(draft, x, len(self.axes)), self.axes)


_Rearrangement = _Reshape | _Permutation


@register(Stage.CANCEL_VIEWS, order=20)
class CancelAcrossRegion(Rule):
    """Cancels views or permutes by rearranging every tensor in the region that lies between them.

    A region is a connected set of calls that commute with the rearrangement, such as pointwise ones.
    """

    root_kernels = (VIEW, PERMUTE)
    supports = Support.QUANTIZED_WEIGHTS

    def prepare(self) -> None:
        # Each tensor is visited once for each rearrangement, which keeps the time linear.
        self._visited: set[tuple[_Rearrangement, Operand]] = set()

    def alternatives(self) -> Iterator[Rule]:
        """Tries the region after the root, and then the region before it."""
        root = self.root
        forward = _Reshape.of(root) if root.name == VIEW else _Permutation(tuple(root.args["axes"]))
        sides: list[tuple[_Rearrangement, Operand]] = [
            (forward.inverse(), root.result),
            (forward, root.args["x"]),
        ]
        for rearrangement, start in sides:
            self.rearrangement = rearrangement
            self.start = start
            yield self

    def pattern(self) -> None:
        self.region: dict[Call, None] = {}
        # The views or permutes that touch the region.
        self.borders: set[Call] = set()
        stack = [self.start]
        while stack:
            x = stack.pop()
            if (self.rearrangement, x) in self._visited or not self._can_rearrange(x):
                continue
            self._visited.add((self.rearrangement, x))
            for call in filter(None, (self.graph.producer(x), *self.graph.users(x))):
                if call.name == self.root.name:
                    self.borders.add(call)
                elif call not in self.region and self._commutes(call):
                    self.region[call] = None
                    stack += [call.result, *_operands(call).values()]

    def check(self) -> None:
        require(self.region and len(self.borders) > 1, "there is nothing to cancel")

    def rewrite(self, draft: Draft) -> Replacements:
        replacements: dict[Tensor, Operand] = {}
        rearranged: dict[Operand, Operand] = {}
        for call in self.graph.in_dependency_order(self.region):
            draft.attribute_to(call)
            changes = {
                name: rearranged.get(x) or self.rearrangement.apply(draft, self.graph.latest(x, replacements))
                for name, x in _operands(call).items()
            }
            rearranged[call.result] = draft.like(call, **changes)
            replacements |= self._restore_for_outside(draft, call.result, rearranged[call.result])
        return replacements

    def _can_rearrange(self, x: Operand) -> bool:
        return type(x) is Tensor and x.is_static and self.rearrangement.applies_to(x)

    def _commutes(self, call: Call) -> bool:
        """Says whether the call gives the rearranged result when it gets rearranged operands."""
        keeps_its_rows = call.name in _ROW_WISE and self.rearrangement.keeps_rows
        if not (KERNELS[call.name].is_pointwise or keeps_its_rows) or not self.graph.can_rewrite(call):
            return False
        if not self.rearrangement.applies_to(call.result):
            return False
        return all(map(self.rearrangement.applies_to_broadcast, _operands(call).values()))

    def _restore_for_outside(self, draft: Draft, old: Tensor, rearranged: Operand) -> Replacements:
        """Undoes the rearrangement for the users outside the region. At a border, the two copies merge."""
        outside = [user for user in self.graph.users(old) if user not in self.region]
        is_output = self.graph.is_output(old)
        if not outside and not is_output:
            return {}
        restored = self.rearrangement.inverse().apply(draft, rearranged)
        require(restored.shape == old.shape, "the result was broadcast to fewer axes")
        borders = [user for user in outside if user.name == self.root.name and self.graph.can_rewrite(user)]
        replacements = {old: restored} if is_output or len(borders) < len(outside) else {}
        return replacements | {border.result: _repeat_on(draft, border, restored) for border in borders}


def _operands(call: Call) -> dict[str, Operand]:
    parameters = KERNELS[call.name].parameters
    return {name: arg for name, arg in call.args.items() if parameters[name].is_operand}


def _repeat_on(draft: Draft, call: Call, x: Operand) -> Operand:
    """Applies a view or permute to another tensor. It merges with a producer of the same kind."""
    draft.attribute_to(call)
    if call.name == VIEW:
        return view(draft, x, call.result.shape)
    return permute(draft, x, call.args["axes"])
