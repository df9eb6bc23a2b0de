"""How ATen operators become the runtime's calls, one family a file.

A rule both decides and lowers: it is refused wherever one of its conditions fails, or a kernel objects.
"""

from ptekit.backends.vulkan.ops import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    convolution,
    creation,
    division,
    embedding,
    indexing,
    kv_cache,
    logic,
    matrix,
    movement,
    normalization,
    ordering,
    pooling,
    powers,
    quantized,
    reduction,
    sampling,
    scattering,
    sizes,
    statistics,
    writing,
)
from ptekit.backends.vulkan.ops.rule import CONDITIONS, RULES

__all__ = ["CONDITIONS", "RULES"]
