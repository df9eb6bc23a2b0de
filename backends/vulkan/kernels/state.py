"""Kernels that write into part of a tensor that persists."""

from dataclasses import replace

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, State
from ptekit.backends.vulkan.kernels.kernel import Padding, kernel
from ptekit.backends.vulkan.kernels.parameter import SIZE, STATE, TENSOR
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.verdict import require

UPDATE_CACHE = "update_cache.default"


def _with_rows(rows: torch.Tensor, cache: torch.Tensor, position: int) -> torch.Tensor:
    """The shader clears as many later positions as its work groups overhang, so nothing may rely on them."""
    updated = cache.slice_scatter(rows, 1, position, position + rows.shape[1])
    updated[:, position + rows.shape[1] :] = 0
    return updated


@kernel(
    UPDATE_CACHE,
    {"rows": replace(TENSOR, layouts=lambda cache: (cache, Layout.BUFFER)), "cache": STATE, "position": SIZE},
    reference=_with_rows,
    layouts=[Layout.WIDTH, Layout.BUFFER],
    padding=Padding.FINITE,
)
def update_cache(rows: Operand, cache: State, **_: object) -> list[Shape]:
    """Both are (1, positions, heads, head size)."""
    require(rows.rank == cache.rank == 4 and rows.shape[0] == cache.shape[0] == 1, "a cache has one sequence")
    require(rows.shape[2:] == cache.shape[2:], "the rows do not match the cache")
    require(bound(cache.shape[3]) % 4 == 0, "the shader writes whole texels of each head")
    require(rows.bounds[1] <= cache.bounds[1], "there are more rows than the cache holds")
    return []
