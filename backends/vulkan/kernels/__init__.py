"""The runtime's contract: what each of its operators takes, in which layouts, and where it goes wrong.

The builder, the passes, the validator and the interpreter all read this one table. It describes ExecuTorch at
commit cff6f4dd32e630945b7188512c1f2b4f102b05ad, and lists only the operators that ptekit's builder can emit.
"""

from ptekit.backends.vulkan.kernels import (  # noqa: F401
    int8,
    kv_cache,
    matmul,
    movement,
    pointwise,
    quantized,
    reduction,
    sizes,
    window,
)
from ptekit.backends.vulkan.kernels.kernel import KERNELS, Kernel, LayoutChoice, Padding, Precision

__all__ = ["KERNELS", "Kernel", "LayoutChoice", "Padding", "Precision"]
