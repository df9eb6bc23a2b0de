"""Computes only the parts of a tensor that are read. A slice moves up until a weight absorbs it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from ptekit.backends.vulkan.economies.editor import Draft, Editor, Replacements, editing, is_plain
from ptekit.backends.vulkan.economies.layers import LAYERS, channel_axis, is_dense, picked
from ptekit.backends.vulkan.ir import Call, Graph, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.kernels.reduction import LAYER_NORM, RMS_NORM
from ptekit.backends.vulkan.ops.movement import permute, take, view
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import Refusal, require

_PRODUCTS = ("aten.mm.default", "aten.bmm.default")


@dataclass(frozen=True)
class _Part:
    of: Operand
    axis: int
    indices: range


@dataclass(frozen=True)
class _Recipe:
    """How a call gives a part of its result."""

    # The arguments that change. A `_Part` stands for that part.
    args: dict[str, Any]
    # In place of the call itself. It takes the draft, and then those arguments by keyword.
    make: Callable[..., Operand] | None = None


def compute_only_what_is_read(graph: Graph, target: Target) -> None:
    with editing(graph, target) as editor:
        for x in dict.fromkeys(call.args["x"] for call in editor.calls(SLICE)):
            editor.attempt(partial(_narrow, x))


def _narrow(x: Tensor, draft: Draft) -> Replacements:
    editor, slices = draft.editor, draft.editor.readers(x)
    require(slices and not editor.is_output(x), "all of it is read")
    require(all(call.name == SLICE and is_plain(call) for call in slices), "all of it is read")
    wanted = {call.tensor_results[0]: _part_taken_by(call) for call in slices}
    made: dict[_Part, Operand] = {}

    def value(arg: Any) -> Any:
        if isinstance(arg, list):
            return list(map(value, arg))
        if isinstance(arg, _Part) and arg not in made:
            made[arg] = _cut(draft, arg)
        return made[arg] if isinstance(arg, _Part) else arg

    plan = _plan(editor, x, list(wanted.values()))
    require(plan, "its maker cannot give a part")
    for call, part, recipe in reversed(plan):
        draft.works_for(call)
        args = {name: value(arg) for name, arg in recipe.args.items()}
        made[part] = recipe.make(draft, **args) if recipe.make else draft.like(call, **args)
    return {result: made[part] for result, part in wanted.items()}


def _plan(editor: Editor, x: Tensor, wanted: list[_Part]) -> list[tuple[Call, _Part, _Recipe]]:
    """From the last call to the first. A tensor is made in parts once all its readers take parts."""
    demands: dict[Operand, dict[_Part, None]] = defaultdict(dict, {x: dict.fromkeys(wanted)})
    narrowed: dict[Operand, set[Call]] = defaultdict(set)
    plan, pending = [], list[Operand]([x])
    while pending:
        if not (call := editor.maker(tensor := pending.pop())):
            continue
        try:
            require(tensor is call.results[0], "only a first result has a recipe")
            recipes = {part: _recipe(editor, call, part) for part in demands[tensor]}
        except Refusal:
            continue
        plan += [(call, part, recipe) for part, recipe in recipes.items()]
        args = (arg for recipe in recipes.values() for arg in recipe.args.values())
        items = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
        parts = [item for item in items if isinstance(item, _Part)]
        for part in parts:
            demands[part.of][part] = None
        for operand in dict.fromkeys(part.of for part in parts):
            narrowed[operand].add(call)
            if len(narrowed[operand]) == len(editor.readers(operand)) and not editor.is_output(operand):
                pending.append(operand)
    return plan


def _part_taken_by(call: Call) -> _Part:
    x, axis, *ends = call.args.values()
    return _Part(x, axis, range(x.shape[axis])[slice(*ends)])


def _cut(draft: Draft, part: _Part) -> Operand:
    if len(indices := part.indices) == part.of.shape[part.axis]:
        return part.of
    if isinstance(part.of, Weight):
        return picked(part.of, part.axis, indices)
    return take(draft, part.of, part.axis, indices[0], indices[-1] + 1, indices.step)


def _recipe(editor: Editor, call: Call, part: _Part) -> _Recipe:
    args, axis, from_end = call.args, part.axis, part.axis - part.of.rank

    def alike(*names: str) -> _Recipe:
        """These arguments line up with the result, unless they are broadcast."""
        operands = {name: args[name] for name in names if isinstance(args[name], Operand)}
        cut = {name: x for name, x in operands.items() if x.size(from_end) == part.of.shape[axis]}
        return _Recipe({name: _Part(x, x.rank + from_end, part.indices) for name, x in cut.items()})

    require(part.of.bounds[axis] > 1, "there is nothing to leave out")
    if call.name in LAYERS and axis == channel_axis(call):
        require(is_dense(call) and editor.own_weight(call), "its outputs are in groups")
        return _Recipe(
            {name: args[name] and _Part(args[name], 0, part.indices) for name in ("weight", "bias")}
        )
    if KERNELS[call.name].is_pointwise:
        return alike(*args)
    if call.name in (LINEAR, LAYER_NORM, RMS_NORM) and from_end < -1:
        return alike("x")
    if "keepdim" in args and "axes" in args:
        return alike("x")
    if call.name == ATTENTION and from_end < -1:
        return alike("query", "bias") if from_end == -2 else alike(*args)
    if call.name in _PRODUCTS:
        return alike(*{-1: ["right"], -2: ["left"]}.get(from_end, args))
    if call.name == PERMUTE:
        return _Recipe(
            {"x": _Part(args["x"], args["axes"][axis], part.indices)}, partial(permute, axes=args["axes"])
        )
    if call.name == VIEW:
        shape = (*part.of.shape[:axis], len(part.indices), *part.of.shape[axis + 1 :])
        return _Recipe({"x": _before_view(args["x"], part)}, partial(view, shape=shape))
    if call.name == SLICE and args["axis"] == axis:
        ends = slice(part.indices.start, part.indices.stop, part.indices.step)
        return _Recipe({"x": _Part(args["x"], axis, _part_taken_by(call).indices[ends])}, lambda _, x: x)
    if call.name == SLICE:
        return alike("x")
    require(call.name == CAT, "it has no recipe")
    return _through_cat(call, part)


def _before_view(x: Operand, part: _Part) -> _Part:
    """The same elements, along an axis that starts where the part's does."""
    outer, inner = (
        math.prod(sizes) for sizes in (part.of.bounds[: part.axis], part.of.bounds[part.axis + 1 :])
    )
    for axis, size in enumerate(x.bounds):
        if size > 1 and math.prod(x.bounds[:axis]) == outer:
            if (stride := math.prod(x.bounds[axis + 1 :])) == inner:
                return _Part(x, axis, part.indices)
            start, stop = part.indices[0] * inner, (part.indices[-1] + 1) * inner
            if part.indices.step == 1 and start % stride == stop % stride == 0:
                return _Part(x, axis, range(start // stride, stop // stride))
    raise Refusal("the view scatters it")


def _through_cat(call: Call, part: _Part) -> _Recipe:
    pieces, axis, indices = call.args["parts"], part.axis, part.indices
    if call.args["axis"] != axis:
        return _Recipe({"parts": [_Part(piece, axis, indices) for piece in pieces]})
    require(indices.step == 1, "it skips elements")
    starts = accumulate((piece.shape[axis] for piece in pieces), initial=0)
    overlaps = [
        _Part(piece, axis, range(piece.shape[axis])[max(indices.start - at, 0) : max(indices.stop - at, 0)])
        for piece, at in zip(pieces, starts, strict=False)
    ]
    kept = [each for each in overlaps if each.indices]
    return _Recipe({"parts": kept}, None if len(kept) > 1 else lambda _, parts: parts[0])
