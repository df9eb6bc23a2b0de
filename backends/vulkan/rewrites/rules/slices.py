"""Computes only the parts of a tensor that are read, by moving slices up until a weight absorbs them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ptekit.backends.vulkan.ir import Call, Operand, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matmul import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.kernels.reduction import LAYER_NORM, RMS_NORM
from ptekit.backends.vulkan.ops.movement import permute, take, view
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import LAYERS, MATMULS, channel_axis, is_dense, select_from_weight
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import Refusal, require


@dataclass(frozen=True)
class _Part:
    """The entries of a tensor or a weight at some indices along one axis."""

    whole: Operand
    axis: int
    indices: range


@dataclass(frozen=True)
class _Recipe:
    """How to compute a part of a call's result from parts of its arguments."""

    # The arguments that change. A `_Part` among them stands for the operand with those entries.
    args: dict[str, Any]
    # If given, this replaces the call's kernel. It takes the draft, and then `args` by keyword.
    build: Callable[..., Operand] | None = None

    def parts(self) -> Iterator[_Part]:
        for arg in self.args.values():
            items = arg if isinstance(arg, list) else [arg]
            yield from (item for item in items if isinstance(item, _Part))


class _Step(NamedTuple):
    """The recipe for one part of one call's result."""

    call: Call
    part: _Part
    recipe: _Recipe


@register(Stage.HOIST_SLICES, order=10)
class HoistSlices(Rule):
    """Replaces all the slices of a tensor with calls that compute only those slices.

    The root is the tensor's first slice.
    """

    root_kernels = (SLICE,)
    supports = Support.QUANTIZED_WEIGHTS

    def prepare(self) -> None:
        self._first_slices: dict[Operand, Call] = {}
        for call in self.graph.calls(SLICE):
            self._first_slices.setdefault(call.args["x"], call)

    def pattern(self) -> None:
        x = self.root.args["x"]
        require(self._first_slices.get(x) is self.root, "the tensor has been tried")
        require(not self.graph.is_output(x), "the whole tensor is an output")
        slices = self.graph.users(x)
        require(
            all(call.name == SLICE and self.graph.can_rewrite(call) for call in slices), "all of it is read"
        )
        self.wanted = {call.result: _part_taken_by(call) for call in slices}
        self.steps = self._find_steps(x, self.wanted.values())

    def check(self) -> None:
        require(self.steps, "the producer cannot compute a part of its result")

    def rewrite(self, draft: Draft) -> Replacements:
        built: dict[_Part, Operand] = {}

        def resolve(arg: Any) -> Any:
            if isinstance(arg, list):
                return list(map(resolve, arg))
            if not isinstance(arg, _Part):
                return arg
            if arg not in built:
                built[arg] = _slice_out(draft, arg)
            return built[arg]

        for call, part, recipe in reversed(self.steps):
            draft.attribute_to(call)
            args = {name: resolve(arg) for name, arg in recipe.args.items()}
            built[part] = recipe.build(draft, **args) if recipe.build else draft.like(call, **args)
        return {result: built[part] for result, part in self.wanted.items()}

    def _find_steps(self, x: Operand, wanted: Iterable[_Part]) -> list[_Step]:
        """Returns the steps, last first. A tensor is computed in parts once all its users read parts."""
        demanded: dict[Operand, dict[_Part, None]] = defaultdict(dict, {x: dict.fromkeys(wanted)})
        users_of_parts: dict[Operand, set[Call]] = defaultdict(set)
        steps: list[_Step] = []
        stack = [x]
        while stack:
            tensor = stack.pop()
            call = self.graph.producer(tensor)
            if call is None or tensor is not call.results[0]:
                continue
            try:
                new_steps = [_Step(call, part, self._recipe(call, part)) for part in demanded[tensor]]
            except Refusal:
                continue
            steps += new_steps
            parts = [part for step in new_steps for part in step.recipe.parts()]
            for part in parts:
                demanded[part.whole][part] = None
            for operand in dict.fromkeys(part.whole for part in parts):
                users_of_parts[operand].add(call)
                all_read_parts = len(users_of_parts[operand]) == len(self.graph.users(operand))
                if all_read_parts and not self.graph.is_output(operand):
                    stack.append(operand)
        return steps

    def _recipe(self, call: Call, part: _Part) -> _Recipe:
        require(part.whole.bounds[part.axis] > 1, "there is nothing to leave out")
        if call.name in LAYERS and part.axis == channel_axis(call):
            require(is_dense(call), "its outputs are in groups")
            # The slices stop here, where the driver would reject the whole change.
            require(not self.graph.has_tied_weight(call), "a tied weight cannot be sliced")
            names = [name for name in ("weight", "bias") if call.args[name]]
            return _Recipe({name: _Part(call.args[name], 0, part.indices) for name in names})
        if call.name == PERMUTE:
            axes = call.args["axes"]
            return _Recipe(
                {"x": _Part(call.args["x"], axes[part.axis], part.indices)}, partial(permute, axes=axes)
            )
        if call.name == VIEW:
            return _through_view(call, part)
        if call.name == SLICE and call.args["axis"] == part.axis:
            return _through_slice(call, part)
        if call.name == CAT:
            return _through_cat(call, part)
        return _through_aligned_operands(call, part)


def _part_taken_by(call: Call) -> _Part:
    x, axis, start, end, step = call.args.values()
    return _Part(x, axis, range(x.shape[axis])[start:end:step])


def _slice_out(draft: Draft, part: _Part) -> Operand:
    indices = part.indices
    if len(indices) == part.whole.shape[part.axis]:
        return part.whole
    if isinstance(part.whole, Weight):
        return select_from_weight(part.whole, part.axis, indices)
    return take(draft, part.whole, part.axis, indices[0], indices[-1] + 1, indices.step)


def _through_aligned_operands(call: Call, part: _Part) -> _Recipe:
    """Takes the same indices from each operand that lines up with the result and is not broadcast."""
    axis_from_end = part.axis - part.whole.rank
    changes = {}
    for name in _aligned_parameters(call, axis_from_end):
        x = call.args[name]
        if isinstance(x, Operand) and x.size(axis_from_end) == part.whole.shape[part.axis]:
            changes[name] = _Part(x, x.rank + axis_from_end, part.indices)
    return _Recipe(changes)


def _aligned_parameters(call: Call, axis_from_end: int) -> list[str]:
    """Returns the parameters whose entries along an axis correspond one to one to those of the result."""
    is_columns = axis_from_end == -1
    is_rows = axis_from_end == -2
    is_reduction = "keepdim" in call.args and "axes" in call.args
    if KERNELS[call.name].is_pointwise:
        return list(call.args)
    if call.name == SLICE or is_reduction:
        return ["x"]
    if call.name in (LINEAR, LAYER_NORM, RMS_NORM) and not is_columns:
        return ["x"]
    if call.name == ATTENTION and not is_columns:
        return ["query", "bias"] if is_rows else list(call.args)
    require(call.name in MATMULS, "the kernel cannot compute a part of its result")
    if is_columns:
        return ["right"]
    return ["left"] if is_rows else ["left", "right"]


def _through_view(call: Call, part: _Part) -> _Recipe:
    shape = list(part.whole.shape)
    shape[part.axis] = len(part.indices)
    return _Recipe({"x": _same_elements_in(call.args["x"], part)}, partial(view, shape=tuple(shape)))


def _same_elements_in(x: Operand, part: _Part) -> _Part:
    """Returns the part of a view's operand `x` that holds the same elements as a part of its result."""
    outer = math.prod(part.whole.bounds[: part.axis])
    inner = math.prod(part.whole.bounds[part.axis + 1 :])
    for axis, size in enumerate(x.bounds):
        if size == 1 or math.prod(x.bounds[:axis]) != outer:
            continue
        stride = math.prod(x.bounds[axis + 1 :])
        if stride == inner:
            return _Part(x, axis, part.indices)
        start = part.indices[0] * inner
        stop = (part.indices[-1] + 1) * inner
        if part.indices.step == 1 and start % stride == 0 and stop % stride == 0:
            return _Part(x, axis, range(start // stride, stop // stride))
    raise Refusal("the view scatters the part")


def _through_slice(call: Call, part: _Part) -> _Recipe:
    """Combines two slices along the same axis."""
    indices = _part_taken_by(call).indices[part.indices.start : part.indices.stop : part.indices.step]
    return _Recipe({"x": _Part(call.args["x"], part.axis, indices)}, lambda _draft, x: x)


def _through_cat(call: Call, part: _Part) -> _Recipe:
    operands = call.args["parts"]
    if call.args["axis"] != part.axis:
        return _Recipe({"parts": [_Part(x, part.axis, part.indices) for x in operands]})
    require(part.indices.step == 1, "the slice skips elements")
    overlaps = []
    offset = 0
    for x in operands:
        size = x.shape[part.axis]
        start = max(part.indices.start - offset, 0)
        stop = min(part.indices.stop - offset, size)
        if start < stop:
            overlaps.append(_Part(x, part.axis, range(start, stop)))
        offset += size
    if len(overlaps) == 1:
        return _Recipe({"parts": overlaps}, lambda _draft, parts: parts[0])
    return _Recipe({"parts": overlaps})
