"""Embedding lookups."""

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import EMBEDDING
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.dequantize import look_up
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape


@lowers(aten.embedding.default)
def embedding(
    builder: Builder, table: Operand | QuantizedWeight, indices: Operand, *_: object, shape: Shape
) -> Operand:
    if isinstance(table, QuantizedWeight):
        builder.graph.lookups.update(builder.debug_handles)
        return view(builder, look_up(builder, table, indices), shape)
    if isinstance(table, Weight) and table.dtype == torch.float32:
        return builder.call(EMBEDDING, table, indices, -1, False, False)
    return view(builder, index_select(builder, table, 0, indices), shape)
