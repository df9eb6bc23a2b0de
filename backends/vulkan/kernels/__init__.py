"""The runtime's contract: what each of its operators takes, in which layouts, and where it goes wrong.

The builder, the layout pass and the validator all read this one table. It describes ExecuTorch at commit
cff6f4dd32e630945b7188512c1f2b4f102b05ad, and lists only the operators that ptekit emits.
"""

from ptekit.backends.vulkan.kernels import matrix, movement, pointwise, reduction, sizes, window  # noqa: F401
from ptekit.backends.vulkan.kernels.kernel import KERNELS, Kernel, Kind, Padding

__all__ = ["KERNELS", "Kernel", "Kind", "Padding"]
