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
from ptekit.backends.vulkan.kernels.kernel import needs_to_upload
from ptekit.backends.vulkan.kernels.movement import COPY, PREPACK
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature, Needs, Quirk, Target, groups_for, needs_to_store
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.payload_facts import DeviceNeeds


class Assessment:
    """What a graph needs of a device, and where it exceeds a target.

    For a call in `unchecked`, only its tensors are counted, and not what the runtime would allocate for it.
    """

    def __init__(self, graph: Graph, unchecked: Container[Call] = ()) -> None:
        self._graph = graph
        self._unchecked = unchecked
        # The default target has every quirk that adds to the needs.
        self._total = reduce(operator.or_, _needs_by_location(graph, Target(), unchecked).values(), Needs())

    def misfits(self, target: Target) -> list[str]:
        """Returns a sentence for each limit of the target that an input, a call or an output exceeds."""
        if not target.excess(self._total):
            return []
        located = _needs_by_location(self._graph, target, self._unchecked)
        return [f"{where} {text}" for where, needs in located.items() for text in target.shortfalls(needs)]

    def summary(self) -> DeviceNeeds:
        return DeviceNeeds(
            largest_texture=list(self._total.texture_extents),
            largest_2d_texture=self._total.weight_texture_extent,
            largest_buffer_bytes=self._total.buffer_bytes,
            work_groups=self._total.work_groups,
            features=sorted(feature.value for feature in self._total.features),
            fits=[name for name, target in FAMILIES.items() if not self.misfits(target)],
        )


def reason_not_to_cross(value: torch.Tensor, options: VulkanOptions) -> str | None:
    """Returns why a tensor cannot be an input or output of a delegate, or None if it can.

    Too many work groups are no reason: they are reported, and some devices run them anyway.
    """
    shape = tuple(upper_bound(size) or 1 for size in value.shape)
    tensor = Tensor(shape, dtype=torch.bool if value.dtype == torch.bool else torch.float32)
    target = replace(options.target, work_groups=2**32)
    excesses = crossing_excesses(tensor, target)
    if not min(excesses.values()):
        return None
    needs = _boundary_needs(tensor, Layout.BUFFER, target, is_output=False)
    cause = next(target.shortfalls(needs), "has too many axes")
    return f"to take a tensor of shape {list(shape)} into or out of a delegate, the runtime {cause}"


def crossing_excesses(tensor: Shaped, target: Target, *, is_output: bool = False) -> dict[Layout, float]:
    """Returns by how much an input or an output would exceed the target, in each layout."""
    return {
        layout: target.excess(_boundary_needs(tensor, layout, target, is_output))
        for layout in Layout
        if target.has_rank_for(tensor, layout)
    } or {Layout.BUFFER: math.inf}


def _boundary_needs(tensor: Shaped, layout: Layout, target: Target, is_output: bool) -> Needs:
    """Returns what an input or an output needs. It passes through a staging buffer, with fp16 as float32."""
    elements = stored_elements(tensor, layout)
    element_bytes = 1 if tensor.dtype.itemsize == 1 else 4
    is_flat = is_output and (Quirk.FLAT_READBACK in target.quirks or element_bytes == 1)
    staging = Needs(buffer_bytes=elements * element_bytes, work_groups=groups_for(elements) if is_flat else 0)
    return needs_to_store(tensor, layout, is_written=True) | staging


def _needs_by_location(graph: Graph, target: Target, unchecked: Container[Call]) -> dict[str, Needs]:
    """Returns the needs of each input, call and output, by the words that name it in a message."""

    def at_boundary(values: list[object], side: str) -> dict[str, Needs]:
        located = {}
        for position, x in enumerate(values):
            if isinstance(x, Tensor):
                transfer = _boundary_needs(x, _nearest_layout(x), target, is_output=side == "output")
                located[f"{side} {position}"] = _storage_needs(x) | _upload_needs(x) | transfer
        return located

    calls = {
        f"call {index}, {call.name},": _call_needs(call, target, call not in unchecked)
        for index, call in enumerate(graph.calls)
    }
    return at_boundary([*graph.inputs], "input") | calls | at_boundary(graph.outputs, "output")


def _call_needs(call: Call, target: Target, is_checked: bool) -> Needs:
    results = call.tensor_results
    caches = (state for state in call.written_state() if state.layout and state not in results)
    needs = [
        *map(_storage_needs, results),
        *(needs_to_store(x, _nearest_layout(x)) for x in caches),
        *(needs_to_upload(x) for x in call.reads() if isinstance(x, Weight)),
    ]
    if call.name == COPY and any(
        isinstance(x, Tensor) and x.layout is not Layout.BUFFER for x in call.reads()
    ):
        # The work groups of a copy from a texture follow that texture, and not the result.
        needs = [replace(need, work_groups=0) for need in needs]
    if call.name == PREPACK:
        needs += map(_upload_needs, results)
    if is_checked and results and (layout := results[0].layout):
        needs += KERNELS[call.name].needs(written=layout, result=results[0], target=target, **call.args)
    return reduce(operator.or_, needs, Needs())


def _nearest_layout(x: Tensor) -> Layout:
    """Returns a tensor's layout or, for another exporter's tensor, the closest one of ptekit's."""
    is_foreign_texture = isinstance(x, ForeignTensor) and x.packed_axis
    return x.layout or (Layout.WIDTH if is_foreign_texture else Layout.BUFFER)


def _storage_needs(x: Tensor) -> Needs:
    needs = needs_to_store(x, _nearest_layout(x), is_written=True)
    if not (isinstance(x, ForeignTensor) and x.packed_axis):
        return needs
    extents = packed_extents(x, x.packed_axis)
    if x.is_2d:
        return Needs(weight_texture_extent=max(extents), features=needs.features)
    return replace(needs, texture_extents=extents)


def _upload_needs(x: Tensor) -> Needs:
    if x.dtype == torch.bool and x.is_declared_bool:
        return Needs(features=frozenset([Feature.BYTE_STORAGE]))
    return Needs()


def crossing_cost(size: int) -> int:
    """Returns the cost of entering and leaving a delegate with so many bytes, in CPU multiplications.

    A phone takes at least 0.2 ms, in which portable kernels do some 200,000 multiplications.
    """
    return 200_000 + size // 4
