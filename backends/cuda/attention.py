"""Puts the flash attention kernel in the place of `scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.shapes import example_size
from ptekit.backends.cuda.signatures import Kind, Signature
from ptekit.backends.cuda.tiles import Problem, Tiling, padded
from ptekit.exir_ext.graph.operators import arguments

MATRIX_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A block keeps whole heads in registers.
LARGEST_HEAD = 256


def reason_for_math(node: Node, options: CudaOptions) -> str | None:
    """Why a call of attention cannot use the kernel, if it cannot."""
    args = arguments(node)
    query, key, value = (args[name].meta["val"] for name in ("query", "key", "value"))
    head_sizes = (query.shape[-1], value.shape[-1])
    if options.triton_kernel_mode == "OFF":
        return "triton_kernel_mode is OFF"
    if query.dtype not in MATRIX_DTYPES:
        return f"the kernel does not take {query.dtype}"
    if args["dropout_p"]:
        return "the kernel has no dropout"
    if not all(isinstance(size, int) for size in head_sizes) or isinstance(args["scale"], Node):
        return "the kernel needs a fixed head size and scale"
    if max(head_sizes) > LARGEST_HEAD:
        return f"the kernel takes heads of size {LARGEST_HEAD} or less"
    if not query.dim() == key.dim() == value.dim() <= 4:
        return "the kernel takes tensors of one rank, 4 or less"
    if any(statically_known_true(tensor.numel() == 0) for tensor in (query, key, value)):
        return "the kernel takes no empty tensor"
    if args["enable_gqa"] and not all(isinstance(tensor.shape[-3], int) for tensor in (query, key, value)):
        return "the kernel needs a fixed number of grouped heads"
    return None


def flash_attention(
    tiling: Tiling,
    tf32: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Traces as one launch. After `tf32`, its arguments are those of PyTorch's operator."""
    from ptekit.backends.cuda.kernels.flash_attention import ptekit_flash_attention

    rank = query.dim()
    q, k, v = (_four_axes(_dense_rows(tensor)) for tensor in (query, key, value))
    mask = None if attn_mask is None else _four_axes(attn_mask)
    (batch,) = torch.broadcast_shapes(*(tensor.shape[:1] for tensor in (q, k, v)))
    (heads,) = (
        q.shape[1:2] if enable_gqa else torch.broadcast_shapes(*(each.shape[1:2] for each in (q, k, v)))
    )
    queries, keys, key_size, value_size = q.shape[2], k.shape[2], q.shape[3], v.shape[3]

    count, m, n, k_size = map(example_size, (batch * heads, queries, keys, max(key_size, value_size)))
    layouts = {
        f"{name}{suffix}": [*map(example_size, numbers)]
        for name, tensor in {"query": q, "key": k, "value": v, "mask": mask}.items()
        if tensor is not None
        for suffix, numbers in (("", tensor.shape), ("_strides", _strides(tensor)))
    }
    is_boolean = mask is not None and mask.dtype == torch.bool
    signature = Signature.of(Kind.ATTENTION, q.dtype, tf32, **layouts, boolean=is_boolean, causal=is_causal)
    number, tile = tiling.choose(Problem(count, m, n, k_size, q.element_size(), True, str(signature)))
    out = q.new_empty(batch, queries, heads, value_size)
    grid = ((queries + tile.m - 1) // tile.m * heads * batch,)
    torch.library.wrap_triton(ptekit_flash_attention)[grid](
        *(q, k, v, mask, out, heads, queries, keys),
        *(stride for tensor in (q, k, v) for stride in _strides(tensor)[:3]),
        *([0] * 4 if mask is None else _strides(mask)),
        SCALE=1 / math.sqrt(key_size) if scale is None else float(scale),
        IS_CAUSAL=is_causal,
        MASK_KIND="none" if mask is None else "boolean" if is_boolean else "additive",
        PRECISION="tf32" if tf32 else "ieee",
        HEADS_PER_KEY=heads // k.shape[1] if enable_gqa else 1,
        HEADS_PER_VALUE=heads // v.shape[1] if enable_gqa else 1,
        KEY_SIZE=key_size,
        KEY_BLOCK=padded(key_size),
        VALUE_SIZE=value_size,
        VALUE_BLOCK=padded(value_size),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        PROBLEM_ID=number,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out.transpose(1, 2)[(0,) * (4 - rank)]


def _four_axes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(None,) * (4 - tensor.dim())]


def _dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if statically_known_true(tensor.stride(-1) == 1) else tensor.contiguous()


def _strides(tensor: torch.Tensor) -> list[Any]:
    """With 0 for an axis that broadcasts."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [0 if statically_known_true(size == 1) else stride for size, stride in pairs]
