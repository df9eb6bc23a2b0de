"""A linear layer that reads its weight a block of rows at a time."""

import torch
import torch.nn.functional as F

from ptekit.exir_ext.chunks import chunks, map_chunks, scratch
from ptekit.exir_ext.offload.mapped_files import release_pages
from ptekit.exir_ext.torch_internals import onednn_linear

# A weight with fewer elements is not worth keeping in a file, or cutting into blocks.
LARGE_WEIGHT = 2**16
_ELEMENTS_PER_BLOCK = 2**20
# A matmul's kernels are fastest on a multiple of this many rows.
_ROW_MULTIPLE = 64
# oneDNN first packs the weight, which fewer rows of input do not pay for.
_FEWEST_ROWS_FOR_ONEDNN = 5


def is_large_linear(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Says whether a linear layer's call is one for `linear_in_blocks`."""
    is_large = weight.dim() == 2 and weight.numel() >= LARGE_WEIGHT
    is_float32 = x.dtype == weight.dtype == torch.float32
    return is_large and is_float32 and x.numel() > 0 and not torch.is_grad_enabled()


def linear_in_blocks(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Computes a linear layer in float32, with a weight of any float dtype that may lie in a mapped file.

    Each block is computed by one thread from a float32 copy. So the result's bits depend neither on the
    number of threads nor on how the weight is stored.
    """
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    result = rows.new_empty(len(rows), len(weight))
    linear = onednn_linear if len(rows) >= _FEWEST_ROWS_FOR_ONEDNN else F.linear

    def fill(outputs: slice) -> None:
        stored = weight[outputs]
        block = scratch("weights", stored.shape).copy_(stored)
        release_pages(stored)
        result[:, outputs] = linear(rows, block)

    width = weight.shape[1]
    rows_per_block = max(_ELEMENTS_PER_BLOCK // width // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    map_chunks(fill, chunks(len(weight), width, rows_per_block * width))
    if bias is not None:
        result += bias
    return result.view(*x.shape[:-1], len(weight))
