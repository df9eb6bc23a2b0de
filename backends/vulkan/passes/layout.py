"""Gives every tensor a layout, and inserts a copy wherever a call needs an operand in another layout."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import TEXTURES, stored_elements
from ptekit.backends.vulkan.kernels import KERNELS, LayoutChoice
from ptekit.backends.vulkan.kernels.kv_cache import READ_CACHE, UPDATE_CACHE
from ptekit.backends.vulkan.kernels.matmul import ATTENTION
from ptekit.backends.vulkan.kernels.movement import COPY, PREPACK, SLICE, VIEW
from ptekit.backends.vulkan.kernels.parameter import Parameter
from ptekit.backends.vulkan.kernels.pointwise import CONVERT
from ptekit.backends.vulkan.needs import crossing_excesses
from ptekit.backends.vulkan.passes.padding import PaddingTracker
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.traffic import dispatch_cost_in_bytes
from ptekit.exir_ext.graph.sizes import Shape

# For each tensor, how many more bytes its users move in each layout than in the best layout.
_FutureCosts = dict[Operand, dict[Layout, float]]
_ELEMENTS_PER_TEXEL = 4
_LARGEST_PREPACKED_RANK = 4


def choose_layouts(graph: Graph, target: Target) -> None:
    """Chooses layouts in two sweeps.

    A backward sweep estimates the cost of each layout from the copies that it causes later. A forward sweep
    then gives each call its cheapest layouts.
    """
    options = _options_by_call(graph, target)
    if target.preferred_layouts == frozenset(Layout) and _is_better_in_buffers(options):
        target = replace(target, preferred_layouts=frozenset([Layout.BUFFER]))
    future = _future_costs(graph, options, target)

    for value in graph.inputs:
        if isinstance(value, Tensor):
            is_bytes = value.dtype == torch.uint8
            value.layout = Layout.BUFFER if is_bytes else _upload_layout(value, future, target)
    placer = _Placer(target)
    for call in graph.calls:
        costs = {
            option: placer.cost_of_copies(call, option) + _result_cost(call, option, future)
            for option in _preferred(options[call], target)
        }
        placer.place(call, min(costs, key=costs.__getitem__))

    def readable(output: Any) -> Any:
        """Returns an output in a layout that the target can read back, if there is one."""
        layouts = []
        if isinstance(output, Weight):
            layouts = [_upload_layout(output, future, target)]
        elif isinstance(output, Tensor):
            excesses = crossing_excesses(output, target, is_output=True)
            layouts = [layout for layout, excess in excesses.items() if not excess]
        return placer.in_layout(output, layouts, debug_handles=()) if layouts else output

    graph.outputs = list(map(readable, graph.outputs))
    graph.calls = placer.calls


class _Placer:
    """Rebuilds the list of calls, and reuses each copy of a tensor for as long as the tensor is unchanged."""

    def __init__(self, target: Target) -> None:
        self.calls: list[Call] = []
        self._target = target
        self._copies: dict[Operand, dict[Layout, Tensor]] = defaultdict(dict)
        self._padding = PaddingTracker()

    def cost_of_copies(self, call: Call, option: LayoutChoice) -> float:
        """Returns the cost of the new copies that the call's operands would need for this option."""
        operands = _computed_operands(call).items()
        missing = (x for x, parameter in operands if not self._find(x, parameter.layouts(option.read)))
        return sum(_copy_cost(x, self._target) for x in missing)

    def place(self, call: Call, option: LayoutChoice) -> None:
        """Appends the call in these layouts, after the copies that its operands need."""

        def adapt(parameter: Parameter, arg: Any) -> Any:
            if not parameter.is_operand or arg is None:
                return arg
            if isinstance(arg, list):
                return [adapt(parameter, item) for item in arg]
            return self.in_layout(arg, parameter.layouts(option.read), call.debug_handles)

        if call.name == CONVERT and option.read is not option.written:
            call = KERNELS[COPY].call(
                KERNELS[COPY].bind(call.args["x"], None), call.results, call.debug_handles
            )
        parameters = KERNELS[call.name].parameters
        call.args = {name: adapt(parameters[name], arg) for name, arg in call.args.items()}
        if name := self._padding.parameter_at_risk(call):
            # A view to the same shape writes zeros into the padding.
            x = call.args[name]
            call.args[name] = self._copy(VIEW, [x, None], x.shape, x.layout, call.debug_handles)
        for result in call.tensor_results:
            result.layout = option.written
        self._append(call)

    def in_layout(self, x: Operand, layouts: Sequence[Layout], debug_handles: tuple[int, ...]) -> Tensor:
        """Returns `x` or a copy of it in any of these layouts. A new copy gets the first of them."""
        if existing := self._find(x, layouts):
            return existing
        layout = layouts[0]
        if isinstance(x, Tensor):
            copy = self._copy(COPY, [x, None], x.shape, layout, debug_handles)
        elif x.rank <= _LARGEST_PREPACKED_RANK:
            copy = self._copy(PREPACK, [x], x.shape, layout, debug_handles)
        else:
            flat = self.in_layout(x.reshape((-1,)), layouts, debug_handles)
            copy = self._copy(VIEW, [flat, list(x.shape)], x.shape, layout, debug_handles)
        self._copies[x][layout] = copy
        return copy

    def _find(self, x: Operand, layouts: Sequence[Layout]) -> Tensor | None:
        for candidate in (x, *self._copies[x].values()):
            if isinstance(candidate, Tensor) and candidate.layout in layouts:
                return candidate
        return None

    def _copy(
        self, name: str, args: list[Any], shape: Shape, layout: Layout, debug_handles: tuple[int, ...]
    ) -> Tensor:
        kernel = KERNELS[name]
        copy = Tensor(shape, layout, dtype=args[0].dtype)
        self._append(kernel.call(kernel.bind(*args), [copy], debug_handles))
        return copy

    def _append(self, call: Call) -> None:
        self.calls.append(call)
        self._padding.record(call)
        for state in call.written_state():
            self._copies.pop(state, None)


def _options_by_call(graph: Graph, target: Target) -> dict[Call, list[LayoutChoice]]:
    """Returns the layouts that each call may use, and puts all state in buffers."""
    options = {
        call: KERNELS[call.name].options(call.args, call.tensor_results, target) for call in graph.calls
    }
    kv_caches = {call.args["cache"] for call in graph.calls if call.name == UPDATE_CACHE}
    for call in graph.calls:
        if call.name == SLICE and call.args["x"] in kv_caches:
            # A copy into a texture would take the whole cache, however few of its rows are filled.
            options[call] = [LayoutChoice(Layout.BUFFER, Layout.BUFFER)]
        if call.name == CONVERT:
            options[call] += _casts_by_copying(call, target)
        if pinned := [option for option in options[call] if option.written is call.layout]:
            options[call] = pinned
        for state in call.written_state():
            # When the runtime replays its commands, a driver may discard the contents of a texture.
            state.layout = Layout.BUFFER
            possible = KERNELS[call.name].supported_layouts(call.args, call.tensor_results, target)
            options[call] = [option for option in possible if option.written is Layout.BUFFER]
    return options


def _casts_by_copying(cast: Call, target: Target) -> list[LayoutChoice]:
    """Returns the layouts in which a copy can do a cast: an fp16 texture to a float32 buffer, or back."""
    choices = {
        (torch.float16, torch.float32): [LayoutChoice(texture, Layout.BUFFER) for texture in TEXTURES],
        (torch.float32, torch.float16): [LayoutChoice(Layout.BUFFER, texture) for texture in TEXTURES],
    }.get((cast.args["x"].dtype, cast.result.dtype), [])
    kernel = KERNELS[COPY]
    args = kernel.bind(cast.args["x"], None)
    supported = kernel.supported_layouts(args, [cast.result], target)
    return [
        choice
        for choice in choices
        if choice in supported
        and not any(map(target.excess, kernel.all_needs(args, [cast.result], choice, target)))
    ]


def _is_better_in_buffers(options: dict[Call, list[LayoutChoice]]) -> bool:
    """Says whether the graph is a decoder in which textures would cost more copies than buffers would.

    A KV cache is a buffer, so attention among textures takes four copies. A call that needs textures to sum
    fp16 values takes two among buffers.
    """
    attention_calls = 0
    texture_calls = 0
    for call, choices in options.items():
        if any(choice.written is Layout.BUFFER for choice in choices):
            attention_calls += call.name in (READ_CACHE, ATTENTION)
        else:
            texture_calls += any(result.dtype == torch.float16 for result in call.tensor_results)
    return 4 * attention_calls > 2 * texture_calls


def _preferred(options: list[LayoutChoice], target: Target) -> list[LayoutChoice]:
    return [option for option in options if option.written in target.preferred_layouts] or options


def _upload_layout(x: Operand, future: _FutureCosts, target: Target) -> Layout:
    """Returns the cheapest layout for an input or a weight, among those that come closest to fitting."""
    excesses = crossing_excesses(x, target)
    least_excess = min(excesses.values())
    fitting = [layout for layout, excess in excesses.items() if excess == least_excess]
    preferred = [layout for layout in fitting if layout in target.preferred_layouts]
    return min(preferred or fitting, key=lambda layout: _storage_cost(x, layout) + future[x][layout])


def _future_costs(graph: Graph, options: dict[Call, list[LayoutChoice]], target: Target) -> _FutureCosts:
    future: _FutureCosts = defaultdict(lambda: dict.fromkeys(Layout, 0.0))
    for call in reversed(graph.calls):
        option_costs = [
            (option.read, _result_cost(call, option, future)) for option in _preferred(options[call], target)
        ]
        for x, parameter in _computed_operands(call).items():
            copy_cost = _copy_cost(x, target)
            layout_costs = {}
            for layout in Layout:
                layout_costs[layout] = min(
                    cost if layout in parameter.layouts(read) else cost + copy_cost
                    for read, cost in option_costs
                )
            best = min(layout_costs.values())
            for layout, cost in layout_costs.items():
                # However many users need another layout, one copy serves them all.
                future[x][layout] = min(future[x][layout] + cost - best, copy_cost)
    return future


def _result_cost(call: Call, option: LayoutChoice, future: _FutureCosts) -> float:
    layout = option.written
    return sum(_storage_cost(result, layout) + future[result][layout] for result in call.tensor_results)


def _storage_cost(x: Operand, layout: Layout) -> float:
    """Returns the work of writing `x`, with its padding. A texture's shaders write a texel at a time."""
    elements_per_thread = 1 if layout is Layout.BUFFER else _ELEMENTS_PER_TEXEL
    return stored_elements(x, layout) * x.dtype.itemsize / elements_per_thread


def _copy_cost(x: Tensor, target: Target) -> float:
    """Returns the cost of a shader that reads and writes every element."""
    return 2 * math.prod(x.bounds) * x.dtype.itemsize + dispatch_cost_in_bytes(target)


def _computed_operands(call: Call) -> dict[Tensor, Parameter]:
    """Returns the call's operands without its weights, which are uploaded once, in any layout."""
    return {x: parameter for parameter, x in KERNELS[call.name].operands(call.args) if isinstance(x, Tensor)}
