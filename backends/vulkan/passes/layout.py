"""Gives every tensor a layout, and inserts the copies that this calls for."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import stored_elements
from ptekit.backends.vulkan.kernels import KERNELS, Option
from ptekit.backends.vulkan.kernels.movement import COPY, PREPACK, VIEW
from ptekit.backends.vulkan.kernels.parameter import Parameter
from ptekit.backends.vulkan.kernels.state import READ_CACHE
from ptekit.backends.vulkan.needs import crossing_excesses
from ptekit.backends.vulkan.passes.padding import PaddingTracker
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.traffic import dispatch_cost_in_bytes
from ptekit.exir_ext.graph.sizes import Shape

# What each layout of a tensor costs its readers, above the best one, in bytes moved.
FutureCosts = dict[Operand, dict[Layout, float]]


def choose_layouts(graph: Graph, target: Target) -> None:
    """A sweep backwards prices each layout by the copies it causes later; a sweep forwards then chooses."""
    # A cache is in a buffer. Copies around each layer's attention would cost a token more than textures save.
    if target.preferred_layouts == frozenset(Layout) and any(call.name == READ_CACHE for call in graph.calls):
        target = replace(target, preferred_layouts=frozenset([Layout.BUFFER]))
    options = _options(graph, target)
    future = _future_costs(graph, options, target)
    placer = _Placer(target)

    def cheapest(tensor: Operand) -> Layout:
        excesses = crossing_excesses(tensor, target)
        fitting = [layout for layout, excess in excesses.items() if excess == min(excesses.values())]
        fitting = [layout for layout in fitting if layout in target.preferred_layouts] or fitting
        return min(fitting, key=lambda layout: _storage_cost(tensor, layout) + future[tensor][layout])

    for value in graph.inputs:
        if isinstance(value, Tensor):
            value.layout = Layout.BUFFER if value.dtype == torch.uint8 else cheapest(value)
    for call in graph.calls:
        costs = {
            option: placer.cost(call, option) + _result_cost(call, option, future)
            for option in _preferred(options[call], target)
        }
        placer.place(call, min(costs, key=costs.__getitem__))

    def readable(value: Any) -> Any:
        if isinstance(value, Weight):
            return placer.in_layout(value, [cheapest(value)], ())
        excesses = crossing_excesses(value, target, is_output=True) if isinstance(value, Tensor) else {}
        fitting = [layout for layout, excess in excesses.items() if not excess]
        return placer.in_layout(value, fitting, ()) if fitting else value

    graph.outputs = list(map(readable, graph.outputs))
    graph.calls = placer.calls


class _Placer:
    """Rebuilds the list of calls, making each copy of a tensor once for as long as it is unchanged."""

    def __init__(self, target: Target) -> None:
        self.calls: list[Call] = []
        self._target = target
        self._copies: dict[Operand, dict[Layout, Tensor]] = defaultdict(dict)
        self._padding = PaddingTracker()

    def cost(self, call: Call, option: Option) -> float:
        wanted = _computed_operands(call).items()
        missing = (x for x, parameter in wanted if not self._find(x, parameter.layouts(option.read)))
        return sum(_copy_cost(x, self._target) for x in missing)

    def place(self, call: Call, option: Option) -> None:
        def adapt(parameter: Parameter, arg: Any) -> Any:
            if not parameter.is_operand or arg is None:
                return arg
            if isinstance(arg, list):
                return [adapt(parameter, item) for item in arg]
            return self.in_layout(arg, parameter.layouts(option.read), call.debug_handles)

        parameters = KERNELS[call.name].parameters
        call.args = {name: adapt(parameters[name], arg) for name, arg in call.args.items()}
        if name := self._padding.endangered(call):
            # A view to the same shape writes zeros into the padding.
            x = call.args[name]
            call.args[name] = self._copy(VIEW, [x, None], x.shape, x.layout, call.debug_handles)
        for result in call.tensor_results:
            result.layout = option.written
        self._append(call)

    def in_layout(self, x: Operand, layouts: Sequence[Layout], debug_handles: tuple[int, ...]) -> Tensor:
        """In any of these layouts, or else copied into the first."""
        if found := self._find(x, layouts):
            return found
        if isinstance(x, Tensor):
            copy = self._copy(COPY, [x, None], x.shape, layouts[0], debug_handles)
        elif x.rank <= 4:
            copy = self._copy(PREPACK, [x], x.shape, layouts[0], debug_handles)
        else:
            flat = self.in_layout(x.reshape((-1,)), layouts, debug_handles)
            copy = self._copy(VIEW, [flat, list(x.shape)], x.shape, layouts[0], debug_handles)
        self._copies[x][layouts[0]] = copy
        return copy

    def _find(self, x: Operand, layouts: Sequence[Layout]) -> Tensor | None:
        forms = [x, *self._copies[x].values()]
        return next((form for form in forms if isinstance(form, Tensor) and form.layout in layouts), None)

    def _copy(
        self, name: str, args: list[Any], shape: Shape, layout: Layout, debug_handles: tuple[int, ...]
    ) -> Tensor:
        kernel, copy = KERNELS[name], Tensor(shape, layout, dtype=args[0].dtype)
        self._append(kernel.call(kernel.bind(*args), [copy], debug_handles))
        return copy

    def _append(self, call: Call) -> None:
        self.calls.append(call)
        self._padding.record(call)
        for state in call.written_state():
            self._copies.pop(state, None)


def _options(graph: Graph, target: Target) -> dict[Call, list[Option]]:
    """State is always in a buffer. The runtime's replayed commands may let a driver discard a texture."""
    options = {
        call: KERNELS[call.name].options(call.args, call.tensor_results, target) for call in graph.calls
    }
    for call in graph.calls:
        options[call] = [each for each in options[call] if each.written is call.layout] or options[call]
        for state in call.written_state():
            state.layout = Layout.BUFFER
            takes = KERNELS[call.name].takes(call.args, call.tensor_results, target)
            options[call] = [option for option in takes if option.written is Layout.BUFFER]
    return options


def _preferred(options: list[Option], target: Target) -> list[Option]:
    return [option for option in options if option.written in target.preferred_layouts] or options


def _future_costs(graph: Graph, options: dict[Call, list[Option]], target: Target) -> FutureCosts:
    future: FutureCosts = defaultdict(lambda: dict.fromkeys(Layout, 0.0))
    for call in reversed(graph.calls):
        priced = [(each.read, _result_cost(call, each, future)) for each in _preferred(options[call], target)]
        for x, parameter in _computed_operands(call).items():
            copy = _copy_cost(x, target)
            costs = {
                layout: min(
                    cost + (0 if layout in parameter.layouts(read) else copy) for read, cost in priced
                )
                for layout in Layout
            }
            for layout, cost in costs.items():
                # However many readers want another layout, one copy serves them all.
                future[x][layout] = min(future[x][layout] + cost - min(costs.values()), copy)
    return future


def _result_cost(call: Call, option: Option, future: FutureCosts) -> float:
    written = option.written
    return sum(_storage_cost(result, written) + future[result][written] for result in call.tensor_results)


def _storage_cost(x: Operand, layout: Layout) -> float:
    """Padding is wasted work. A buffer's shaders handle one element where a texture's handle four."""
    return stored_elements(x, layout) * x.dtype.itemsize / (1 if layout is Layout.BUFFER else 4)


def _copy_cost(x: Tensor, target: Target) -> float:
    return 2 * math.prod(x.bounds) * x.dtype.itemsize + dispatch_cost_in_bytes(target)


def _computed_operands(call: Call) -> dict[Tensor, Parameter]:
    """Weights are left out: they are uploaded once, in any layout."""
    return {x: parameter for parameter, x in KERNELS[call.name].operands(call.args) if isinstance(x, Tensor)}
