"""Gives every tensor a layout, and inserts the copies that this calls for."""

import math
from collections import defaultdict
from typing import Any

from ptekit.backends.vulkan.graph import (
    Call,
    Constant,
    Extents,
    Graph,
    Layout,
    Operand,
    Tensor,
    fits,
    stored_elements,
)
from ptekit.backends.vulkan.kernels import KERNELS, Kind
from ptekit.backends.vulkan.kernels.kernel import TEXTURES, Option
from ptekit.backends.vulkan.kernels.movement import PREPACK, TRANSITION, VIEW
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.padding import PaddingTracker
from ptekit.exir_ext.graph.sizes import Shape

# Costs count elements copied. Starting a shader costs about as much as this many.
_DISPATCH_COST = 4096

Costs = dict[Layout, float]


def choose_layouts(graph: Graph, settings: VulkanOptions) -> None:
    """A sweep backwards prices each layout by the copies it causes later; a sweep forwards then chooses."""
    limits, preferred = settings.texture_limits, _preferred(settings)
    options = {call: _options(call, limits, preferred) for call in graph.calls}
    future = _future_costs(graph, options)
    placer = _Placer()

    def cheapest(tensor: Operand) -> Layout:
        fitting = [layout for layout in Layout if fits(tensor, layout, limits)] or [Layout.BUFFER]
        fitting = [layout for layout in fitting if layout in preferred] or fitting
        return min(fitting, key=lambda layout: _storage_cost(tensor, layout) + future[tensor][layout])

    for value in graph.inputs:
        if isinstance(value, Tensor):
            value.layout = cheapest(value)
    for call in graph.calls:
        placer.place(
            call,
            min(
                options[call],
                key=lambda option: placer.cost(call, option) + _result_cost(call, option, future),
            ),
        )
    graph.outputs = [
        placer.in_layout(value, cheapest(value), ()) if isinstance(value, Constant) else value
        for value in graph.outputs
    ]
    graph.calls = placer.calls


class _Placer:
    """Rebuilds the list of calls, making each copy of a tensor once."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._copies: dict[tuple[Operand, Layout], Tensor] = {}
        self._padding = PaddingTracker()

    def cost(self, call: Call, option: Option) -> float:
        read = option[0]
        missing = (
            x for x in _computed_operands(call) if x.layout is not read and (x, read) not in self._copies
        )
        return sum(map(_copy_cost, missing))

    def place(self, call: Call, option: Option) -> None:
        read, written = option

        def adapt(kind: Kind, arg: Any) -> Any:
            if kind is Kind.TENSORS:
                return [adapt(Kind.TENSOR, item) for item in arg]
            return (
                self.in_layout(arg, read, call.debug_handles) if kind.is_operand and arg is not None else arg
            )

        call.args = [
            adapt(kind, arg) for kind, arg in zip(KERNELS[call.name].parameters, call.args, strict=True)
        ]
        if self._padding.endangers(call):
            # A view to the same shape writes zeros into the padding.
            x = call.args[0]
            call.args[0] = self._copy(VIEW, [x, None], x.shape, read, call.debug_handles)
        for result in _tensor_results(call):
            result.layout = written
        self._append(call)

    def in_layout(self, x: Operand, layout: Layout, debug_handles: tuple[int, ...]) -> Tensor:
        if isinstance(x, Tensor) and x.layout is layout:
            return x
        if (x, layout) in self._copies:
            return self._copies[x, layout]
        if isinstance(x, Tensor):
            copy = self._copy(TRANSITION, [x, None], x.shape, layout, debug_handles)
        elif x.rank <= 4:
            copy = self._copy(PREPACK, [x], x.shape, layout, debug_handles)
        else:
            flat = self.in_layout(Constant(x.data.flatten()), layout, debug_handles)
            copy = self._copy(VIEW, [flat, list(x.shape)], x.shape, layout, debug_handles)
        self._copies[x, layout] = copy
        return copy

    def _copy(
        self, name: str, args: list[Any], shape: Shape, layout: Layout, debug_handles: tuple[int, ...]
    ) -> Tensor:
        copy = Tensor(shape, layout, dtype=args[0].dtype)
        self._append(Call(name, args, [copy], debug_handles))
        return copy

    def _append(self, call: Call) -> None:
        self.calls.append(call)
        self._padding.record(call)


def _future_costs(graph: Graph, options: dict[Call, list[Option]]) -> dict[Operand, Costs]:
    """What each layout of a tensor costs its readers, above the best one."""
    future: dict[Operand, Costs] = defaultdict(lambda: dict.fromkeys(Layout, 0.0))
    for call in reversed(graph.calls):
        priced = [(option[0], _result_cost(call, option, future)) for option in options[call]]
        for x in _computed_operands(call):
            costs = {
                layout: min(cost + (0 if read is layout else _copy_cost(x)) for read, cost in priced)
                for layout in Layout
            }
            for layout, cost in costs.items():
                # However many readers want another layout, one copy serves them all.
                future[x][layout] = min(future[x][layout] + cost - min(costs.values()), _copy_cost(x))
    return future


def _preferred(settings: VulkanOptions) -> set[Layout]:
    if settings.storage_type_override == "buffer":
        return {Layout.BUFFER}
    if settings.memory_layout_override:
        return {Layout[settings.memory_layout_override.upper()]}
    return set(TEXTURES if settings.storage_type_override else Layout)


def _options(call: Call, limits: Extents, preferred: set[Layout]) -> list[Option]:
    options = KERNELS[call.name].options(call.args, _tensor_results(call), limits)
    return [option for option in options if option[1] in preferred] or options


def _result_cost(call: Call, option: Option, future: dict[Operand, Costs]) -> float:
    written = option[1]
    return sum(_storage_cost(result, written) + future[result][written] for result in _tensor_results(call))


def _storage_cost(x: Operand, layout: Layout) -> float:
    """Padding is wasted work. A buffer's shaders handle one element where a texture's handle four."""
    return stored_elements(x, layout) / (2 if layout is Layout.BUFFER else 8)


def _copy_cost(x: Operand) -> float:
    return math.prod(x.bounds) + _DISPATCH_COST


def _computed_operands(call: Call) -> list[Tensor]:
    """Constants are left out: they are uploaded once, in any layout."""
    return [x for x in dict.fromkeys(KERNELS[call.name].operands(call.args)) if isinstance(x, Tensor)]


def _tensor_results(call: Call) -> list[Tensor]:
    return [result for result in call.results if isinstance(result, Tensor)]
