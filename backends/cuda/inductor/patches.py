"""The patches that let Inductor compile with no GPU, where it has no hook for that.

`declared_gpu.py` and `codegen.py` use the hooks that do exist.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ptekit.exir_ext.patches.patch import Patch

DEVICE_PROPERTIES = Patch(
    "torch.cuda:get_device_properties",
    reason="It would ask the driver. Inductor reaches it through `torch.cuda.get_device_capability`, "
    "which bypasses the registered device interface.",
    reviewed="cb006011f5d1",
)
CUDA_IS_AVAILABLE = Patch(
    "torch.cuda:is_available",
    reason="On a machine that has a GPU, its presence would reach the output.",
    reviewed="b91a896857c1",
)
TRITON_HASH = Patch(
    "torch.utils._triton:triton_hash_with_backend",
    reason="It hashes all of Triton's files into each kernel's source, for a cache that is not used here.",
    reviewed="b1c1510efbba",
)
IS_SAME_TENSOR = Patch(
    "torch._inductor.graph:is_same_tensor",
    reason="It compares addresses, which fake tensors lack.",
    reviewed="637edee5f3a7",
)
VECTOR_INSTRUCTION_SETS = Patch(
    "torch._inductor.cpu_vec_isa:valid_vec_isa_list",
    reason="For a kernel on the host, it would compile probes of this machine's vector instructions. "
    "`config.cpp.vec_isa_ok` skips them, but its answer stays cached for the caller's own compiles.",
    reviewed="d894b92dbcee",
)
HAS_REDUCTION_MASK = Patch(
    "torch._inductor.codegen.triton:IndexingOptions.has_rmask",
    reason="Inductor can use a load outside the reduction loop that defines it (pytorch/pytorch#193988).",
    reviewed="815d1235f1b8",
)
PROLOGUE_FUSION = Patch(
    "torch._inductor.scheduler:Scheduler.check_prologue_fusion_heuristics_fusable",
    reason="In 16 bits, Inductor would dequantize a weight into memory, and not inside the matmul that uses "
    "it. `InductorChoices` can forbid a fusion, but cannot force one.",
    reviewed="4b1685d33a87",
)
ACCESSED_TENSORS = Patch(
    "torch._higher_order_ops.triton_kernel_wrap:identify_accessed_tensors",
    reason="It would compile each launch of a ptekit kernel twice, only to learn what the kernel writes.",
    reviewed="f00e0d8497de",
)


@contextmanager
def inductor_patched(device_properties: object) -> Iterator[None]:
    """Applies all of this module's patches."""
    with (
        DEVICE_PROPERTIES.applied(lambda *_, **__: device_properties),
        CUDA_IS_AVAILABLE.applied(lambda: False),
        TRITON_HASH.applied(lambda: ""),
        IS_SAME_TENSOR.applied(lambda left, right: left is right),
        VECTOR_INSTRUCTION_SETS.applied(list),
        HAS_REDUCTION_MASK.applied(lambda _: True),
        PROLOGUE_FUSION.applied(_also_fusing_dequantization(PROLOGUE_FUSION.original())),
        ACCESSED_TENSORS.applied(_accesses_by_name),
    ):
        yield


def _also_fusing_dequantization(is_worth_fusing: Callable[..., bool]) -> Callable[..., bool]:
    """Extends Inductor's heuristic to any prologue that reads only weights, of which one is quantized."""
    from torch._inductor.virtualized import V

    def should_fuse(scheduler: Any, prologue: Any, *rest: Any) -> bool:
        reads = {read.name for read in prologue.read_writes.reads}
        weights = V.graph.constants
        if reads <= weights.keys() and any(weights[name].element_size() <= 2 for name in reads):
            return True
        return is_worth_fusing(scheduler, prologue, *rest)

    return should_fuse


def _accesses_by_name(_kernel: Any, arguments: dict[str, Any], _descriptors: Any) -> Any:
    """Reports that a ptekit kernel writes the tensors whose names start with `Out`, and reads the others."""
    from torch._higher_order_ops.triton_kernel_wrap import TensorAccesses
    from torch._inductor.dependencies import ReadWrites, StarDep
    from torch._inductor.ir import TensorBox
    from torch.utils._ordered_set import OrderedSet

    names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor | TensorBox)]
    reads: Any = OrderedSet(StarDep(name) for name in names if not name.startswith("Out"))
    writes: Any = OrderedSet(StarDep(name) for name in names if name.startswith("Out"))
    return TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)
