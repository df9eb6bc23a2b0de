"""Cancels views and permutes, by working in the other arrangement all through what lies between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

from ptekit.backends.vulkan.economies.editor import Draft, Editor, Replacements, editing, is_plain
from ptekit.backends.vulkan.ir import Call, Graph, Operand, Tensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.movement import PERMUTE, VIEW
from ptekit.backends.vulkan.kernels.reduction import LAYER_NORM, RMS_NORM
from ptekit.backends.vulkan.ops.movement import permute, view, with_rank
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import require

_ROW_BY_ROW = (LINEAR, LAYER_NORM, RMS_NORM)


@dataclass(frozen=True)
class _Reshape:
    """Of the leading axes. The last `kept` may have any sizes."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    kept: int

    @property
    def keeps_rows(self) -> bool:
        return self.kept > 0

    def inverse(self) -> "_Reshape":
        return _Reshape(self.after, self.before, self.kept)

    def covers(self, x: Operand) -> bool:
        return x.shape[: x.rank - self.kept] == self.before and x.rank >= self.kept

    def suits(self, x: Operand) -> bool:
        """As an operand, which may be broadcast."""
        shape = (1,) * (len(self.before) + self.kept - x.rank) + x.bounds
        return prod(lead := shape[: len(shape) - self.kept]) == 1 or lead == self.before

    def apply(self, draft: Draft, x: Operand) -> Operand:
        if x.rank <= self.kept and not self.covers(x):
            return x
        lead, tail = x.bounds[: x.rank - self.kept], x.bounds[x.rank - self.kept :]
        return view(draft, x, (*(self.after if prod(lead) > 1 else [1] * len(self.after)), *tail))


@dataclass(frozen=True)
class _Reorder:
    axes: tuple[int, ...]

    @property
    def keeps_rows(self) -> bool:
        return self.axes[-1] == len(self.axes) - 1

    def inverse(self) -> "_Reorder":
        return _Reorder(tuple(map(self.axes.index, range(len(self.axes)))))

    def covers(self, x: Operand) -> bool:
        return x.rank == len(self.axes)

    def suits(self, x: Operand) -> bool:
        return x.rank <= len(self.axes)

    def apply(self, draft: Draft, x: Operand) -> Operand:
        return permute(draft, with_rank(draft, x, len(self.axes)), self.axes) if x.rank else x


_Move = _Reshape | _Reorder


def cancel_detours(graph: Graph, target: Target) -> None:
    with editing(graph, target) as editor:
        for call in editor.calls(PERMUTE):
            if call.args["x"].rank > target.texture_rank:
                editor.attempt(partial(_on_fewer_axes, call))
        tried: set[tuple[_Move, Operand]] = set()
        for call in editor.calls(VIEW, PERMUTE):
            if not any(editor.attempt(partial(each, call)) for each in (_composed, _with_its_ones)):
                any(_try_region(editor, call.name, move, x, tried) for move, x in _sides(call))


def _composed(call: Call, draft: Draft) -> Replacements:
    """Two in a row, as other rewrites leave them."""
    draft.editor.sole_maker(call.args["x"], call.name)
    return {call.tensor_results[0]: _again(draft, call, call.args["x"])}


def _with_its_ones(call: Call, draft: Draft) -> Replacements:
    """A view that only adds or drops axes of size 1 moves ahead of a permute, to join the view there."""
    swap, shape = draft.editor.sole_maker(call.args["x"], PERMUTE), call.tensor_results[0].shape
    x, places = swap.args["x"], [at for at, size in enumerate(shape) if size != 1]
    order = [axis for axis in swap.args["axes"] if x.shape[axis] != 1]
    require(
        call.name == VIEW and [x.shape[axis] for axis in order] == [shape[at] for at in places],
        "it does more",
    )
    sources = dict(zip(places, (places[sorted(order).index(axis)] for axis in order), strict=True))
    axes = [sources.get(at, at) for at in range(len(shape))]
    draft.works_for(swap, call)
    before = view(draft, x, tuple(shape[axes.index(at)] for at in range(len(shape))))
    return {call.tensor_results[0]: permute(draft, before, axes)}


def _again(draft: Draft, call: Call, x: Operand) -> Operand:
    """A view or permute of another tensor. It merges with one that made that."""
    draft.works_for(call)
    return (
        view(draft, x, call.tensor_results[0].shape)
        if call.name == VIEW
        else permute(draft, x, call.args["axes"])
    )


def _on_fewer_axes(call: Call, draft: Draft) -> Replacements:
    """Axes of size 1 go, and those that move together become one."""
    x, result = call.args["x"], call.tensor_results[0]
    real = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    order = enumerate(real.index(axis) for axis in call.args["axes"] if axis in real)
    runs = [[real[at] for _, at in run] for _, run in groupby(order, lambda each: each[1] - each[0])]
    require(len(runs) <= draft.target.texture_rank, "it needs all its axes")
    draft.works_for(call)
    folded = view(draft, x, tuple(prod(x.shape[axis] for axis in run) for run in sorted(runs)))
    moved = permute(draft, folded, [sorted(runs).index(run) for run in runs])
    views = [each for each in draft.editor.readers(result) if each.name == VIEW and is_plain(each)]
    replacements = {each.tensor_results[0]: _again(draft, each, moved) for each in views}
    if len(views) < len(draft.editor.readers(result)) or draft.editor.is_output(result):
        replacements[result] = view(draft, moved, result.shape)
    return replacements


def _sides(call: Call) -> Iterator[tuple[_Move, Operand]]:
    """Either side of a call may take on the arrangement of the other."""
    x, result = call.args["x"], call.tensor_results[0]
    move: _Move
    if call.name == PERMUTE:
        move = _Reorder(tuple(call.args["axes"]))
    else:
        counts = range(min(x.rank, result.rank) + 1)
        kept = max(n for n in counts if x.shape[x.rank - n :] == result.shape[result.rank - n :])
        move = _Reshape(x.bounds[: x.rank - kept], result.bounds[: result.rank - kept], kept)
    yield from ((move.inverse(), result), (move, x))


def _is_indifferent(call: Call, move: _Move) -> bool:
    """Whether it gives the moved result, if it is given moved operands."""
    if not (KERNELS[call.name].is_pointwise or (call.name in _ROW_BY_ROW and move.keeps_rows)):
        return False
    operands = (x for _, x in KERNELS[call.name].operands(call.args))
    return is_plain(call) and move.covers(call.tensor_results[0]) and all(map(move.suits, operands))


def _try_region(
    editor: Editor, kind: str, move: _Move, start: Operand, tried: set[tuple[_Move, Operand]]
) -> bool:
    """The region is all the indifferent calls that are joined to `start` by tensors."""
    region: dict[Call, None] = {}
    borders: set[Call] = set()
    pending = [start]
    while pending:
        if (move, x := pending.pop()) in tried or not (type(x) is Tensor and x.is_static and move.covers(x)):
            continue
        tried.add((move, x))
        for call in filter(None, (editor.maker(x), *editor.readers(x))):
            if call.name == kind:
                borders.add(call)
            elif call not in region and _is_indifferent(call, move):
                region[call] = None
                pending += [call.tensor_results[0], *(x for _, x in KERNELS[call.name].operands(call.args))]
    return len(borders) > 1 and bool(region) and editor.attempt(partial(_rearrange, kind, move, region))


def _rearrange(kind: str, move: _Move, region: dict[Call, None], draft: Draft) -> Replacements:
    editor, replacements = draft.editor, dict[Tensor, Operand]()
    moved: dict[Any, Operand] = {}
    for call in editor.in_order(region):
        draft.works_for(call)
        names = (name for name, parameter in KERNELS[call.name].parameters.items() if parameter.is_operand)
        operands = {name: call.args[name] for name in names}
        changes = {
            name: moved.get(x) or move.apply(draft, editor.current(x, replacements))
            for name, x in operands.items()
        }
        moved[old := call.tensor_results[0]] = draft.like(call, **changes)
        outside = [reader for reader in editor.readers(old) if reader not in region]
        if outside or editor.is_output(old):
            restored = move.inverse().apply(draft, moved[old])
            require(restored.shape == old.shape, "it was broadcast to fewer axes")
            if editor.is_output(old) or not all(each.name == kind and is_plain(each) for each in outside):
                replacements[old] = restored
            for reader in (each for each in outside if each.name == kind and is_plain(each)):
                replacements[reader.tensor_results[0]] = _again(draft, reader, restored)
    return replacements
