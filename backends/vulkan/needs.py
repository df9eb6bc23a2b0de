"""What a finished graph, ptekit's or another exporter's, needs of a device."""

import math
import operator
from collections.abc import Container
from dataclasses import replace
from functools import reduce

import torch

from ptekit.backends.vulkan.families import FAMILIES
from ptekit.backends.vulkan.ir import Call, Graph, Layout, Shaped, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import packed_extents, stored_elements
from ptekit.backends.vulkan.ir.values import ForeignTensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kernel import to_upload
from ptekit.backends.vulkan.kernels.movement import COPY, PREPACK
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature, Needs, Quirk, Target, groups_for, to_store
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.payload_facts import DeviceNeeds


class Assessment:
    """Only the tensors of an `unsound` call are counted, and not what the runtime would make for it."""

    def __init__(self, graph: Graph, unsound: Container[Call] = ()) -> None:
        self._graph, self._unsound = graph, unsound
        # The default target has every quirk that adds to the needs.
        self._most = reduce(operator.or_, _needs_by_place(graph, Target(), unsound).values(), Needs())

    def misfits(self, target: Target) -> list[str]:
        places = _needs_by_place(self._graph, target, self._unsound) if target.excess(self._most) else {}
        return [f"{place} {text}" for place, needs in places.items() for text in target.shortfalls(needs)]

    def summary(self) -> DeviceNeeds:
        return DeviceNeeds(
            largest_texture=list(self._most.texture_extents),
            largest_2d_texture=self._most.weight_texture_extent,
            largest_buffer_bytes=self._most.buffer_bytes,
            work_groups=self._most.work_groups,
            features=sorted(feature.value for feature in self._most.features),
            fits=[name for name, target in FAMILIES.items() if not self.misfits(target)],
        )


def reason_not_to_cross(value: torch.Tensor, options: VulkanOptions) -> str | None:
    """Too many work groups are no reason: they are reported, and some devices take them."""
    shape = tuple(upper_bound(size) or 1 for size in value.shape)
    tensor = Tensor(shape, dtype=torch.bool if value.dtype == torch.bool else torch.float32)
    target = replace(options.target, work_groups=2**32)
    excesses = crossing_excesses(tensor, target)
    if not min(excesses.values()):
        return None
    cause = next(
        target.shortfalls(_to_cross(tensor, Layout.BUFFER, target, is_output=False)), "has too many axes"
    )
    return f"to take a tensor of shape {list(shape)} into or out of a delegate, the runtime {cause}"


def crossing_excesses(tensor: Shaped, target: Target, *, is_output: bool = False) -> dict[Layout, float]:
    """By how much each layout would miss the target, for an input or an output."""
    return {
        layout: target.excess(_to_cross(tensor, layout, target, is_output))
        for layout in Layout
        if target.has_rank_for(tensor, layout)
    } or {Layout.BUFFER: math.inf}


def _to_cross(tensor: Shaped, layout: Layout, target: Target, is_output: bool) -> Needs:
    """It passes through a buffer, in which halves are float32."""
    elements, width = stored_elements(tensor, layout), 1 if tensor.dtype.itemsize == 1 else 4
    is_flat = is_output and (Quirk.FLAT_READBACK in target.quirks or width == 1)
    staging = Needs(buffer_bytes=elements * width, work_groups=groups_for(elements) if is_flat else 0)
    return to_store(tensor, layout, is_written=True) | staging


def _needs_by_place(graph: Graph, target: Target, unsound: Container[Call]) -> dict[str, Needs]:
    def crossing(values: list[object], side: str) -> dict[str, Needs]:
        return {
            f"{side} {position}": _stored(x) | _uploaded(x) | _to_cross(x, _like(x), target, side == "output")
            for position, x in enumerate(values)
            if isinstance(x, Tensor)
        }

    calls = {
        f"call {index}, {call.name},": _of_call(call, target, call not in unsound)
        for index, call in enumerate(graph.calls)
    }
    return crossing([*graph.inputs], "input") | calls | crossing(graph.outputs, "output")


def _of_call(call: Call, target: Target, is_sound: bool) -> Needs:
    results = call.tensor_results
    caches = (state for state in call.written_state() if state.layout and state not in results)
    needs = [
        *map(_stored, results),
        *(to_store(x, _like(x)) for x in caches),
        *(to_upload(x) for x in call.reads() if isinstance(x, Weight)),
    ]
    if call.name == COPY and any(
        isinstance(x, Tensor) and x.layout is not Layout.BUFFER for x in call.reads()
    ):
        # Its work groups follow the texture that it reads.
        needs = [replace(each, work_groups=0) for each in needs]
    if call.name == PREPACK:
        needs += map(_uploaded, results)
    if is_sound and results and (layout := results[0].layout):
        needs += KERNELS[call.name].needs(written=layout, result=results[0], target=target, **call.args)
    return reduce(operator.or_, needs, Needs())


def _like(x: Tensor) -> Layout:
    """The layout that is closest to a foreign one."""
    is_foreign_texture = isinstance(x, ForeignTensor) and x.packed_axis
    return x.layout or (Layout.WIDTH if is_foreign_texture else Layout.BUFFER)


def _stored(x: Tensor) -> Needs:
    needs = to_store(x, _like(x), is_written=True)
    if not (isinstance(x, ForeignTensor) and x.packed_axis):
        return needs
    extents = packed_extents(x, x.packed_axis)
    if x.is_2d:
        return Needs(weight_texture_extent=max(extents), features=needs.features)
    return replace(needs, texture_extents=extents)


def _uploaded(x: Tensor) -> Needs:
    return Needs(features=frozenset([Feature.BYTE_STORAGE] * (x.dtype == torch.bool and x.is_declared_bool)))


def crossing_cost(size: int) -> int:
    """Of entering and leaving a delegate with so many bytes, in what a CPU multiplies meanwhile.

    A phone takes 0.2 ms at the least, in which portable kernels do some 200,000.
    """
    return 200_000 + size // 4
