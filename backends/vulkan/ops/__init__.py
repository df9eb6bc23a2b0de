"""The rules that lower ATen operators to the runtime's calls, with one family of operators to a file.

A rule both decides and lowers: a call is refused if one of the rule's conditions fails, or if a kernel
rejects its arguments.
"""

from ptekit.backends.vulkan.ops import (  # noqa: F401
    activation,
    arithmetic,
    assignment,
    attention,
    convolution,
    creation,
    division,
    embedding,
    experts,
    grid_sample,
    indexing,
    kv_cache,
    logic,
    matmul,
    movement,
    normalization,
    padding,
    pooling,
    powers,
    quantized,
    reduction,
    scatter,
    sizes,
    sorting,
    statistics,
    strides,
)
from ptekit.backends.vulkan.ops.rule import CONDITIONS, RULES

__all__ = ["CONDITIONS", "RULES"]
