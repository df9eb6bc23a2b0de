"""Implements `scaled_dot_product_attention` with the flash attention kernel."""

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.backends.cuda.operators.sizes import Size, example_size
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.backends.cuda.tuning.tiles import TilingProblem, padded
from ptekit.exir_ext.graph.operators import arguments

MATMUL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A block keeps whole heads in registers.
MAX_HEAD_SIZE = 256


def reason_for_math(node: Node, options: CudaOptions) -> str | None:
    """Returns why an attention call must be decomposed into plain math, or None if the kernel takes it."""
    args = arguments(node)
    query, key, value = (args[name].meta["val"] for name in ("query", "key", "value"))
    head_sizes = (query.shape[-1], value.shape[-1])
    if options.triton_kernel_mode == "OFF":
        return "triton_kernel_mode is OFF"
    if query.dtype not in MATMUL_DTYPES:
        return f"the kernel does not take {query.dtype}"
    if args["dropout_p"]:
        return "the kernel has no dropout"
    if not all(isinstance(size, int) for size in head_sizes) or isinstance(args["scale"], Node):
        return "the kernel needs a fixed head size and scale"
    if max(head_sizes) > MAX_HEAD_SIZE:
        return f"the kernel takes heads of size {MAX_HEAD_SIZE} or less"
    if not query.dim() == key.dim() == value.dim() <= 4:
        return "the kernel takes tensors of one rank, 4 or less"
    if any(statically_known_true(tensor.numel() == 0) for tensor in (query, key, value)):
        return "the kernel takes no empty tensor"
    if args["enable_gqa"] and not all(isinstance(tensor.shape[-3], int) for tensor in (query, key, value)):
        return "the kernel needs a fixed number of grouped heads"
    return None


def flash_attention(
    selector: TileSelector,
    tf32: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes attention in one launch. The arguments after `tf32` are those of PyTorch's operator."""
    from ptekit.backends.cuda.kernels.flash_attention import ptekit_flash_attention

    q, k, v = (_as_4d(_with_dense_rows(tensor)) for tensor in (query, key, value))
    mask = None if attn_mask is None else _as_4d(attn_mask)
    (batch,) = torch.broadcast_shapes(q.shape[:1], k.shape[:1], v.shape[:1])
    if enable_gqa:
        heads = q.shape[1]
    else:
        (heads,) = torch.broadcast_shapes(q.shape[1:2], k.shape[1:2], v.shape[1:2])
    queries, key_size = q.shape[2:]
    keys = k.shape[2]
    value_size = v.shape[3]

    problem = TilingProblem(
        batch=example_size(batch * heads),
        m=example_size(queries),
        n=example_size(keys),
        k=example_size(max(key_size, value_size)),
        itemsize=q.element_size(),
        is_attention=True,
        key=str(_signature(q, k, v, mask, tf32=tf32, is_causal=is_causal)),
    )
    problem_id, tile = selector.select(problem)
    out = q.new_empty(batch, queries, heads, value_size)
    blocks_per_head = (queries + tile.m - 1) // tile.m
    torch.library.wrap_triton(ptekit_flash_attention)[(blocks_per_head * heads * batch,)](
        *(q, k, v, mask, out, heads, queries, keys),
        *_strides(q)[:3],
        *_strides(k)[:3],
        *_strides(v)[:3],
        *([0] * 4 if mask is None else _strides(mask)),
        SCALE=1 / math.sqrt(key_size) if scale is None else float(scale),
        IS_CAUSAL=is_causal,
        MASK_KIND=_mask_kind(mask),
        PRECISION="tf32" if tf32 else "ieee",
        HEADS_PER_KEY=heads // k.shape[1] if enable_gqa else 1,
        HEADS_PER_VALUE=heads // v.shape[1] if enable_gqa else 1,
        KEY_SIZE=key_size,
        KEY_BLOCK=padded(key_size),
        VALUE_SIZE=value_size,
        VALUE_BLOCK=padded(value_size),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        PROBLEM_ID=problem_id,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    added_axes = 4 - query.dim()
    return out.transpose(1, 2)[(0,) * added_axes]


def _signature(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, tf32: bool, is_causal: bool
) -> Signature:
    layouts = {}
    for name, tensor in {"query": query, "key": key, "value": value, "mask": mask}.items():
        if tensor is not None:
            layouts[name] = [example_size(size) for size in tensor.shape]
            layouts[f"{name}_strides"] = [example_size(stride) for stride in _strides(tensor)]
    is_boolean = _mask_kind(mask) == "boolean"
    return Signature.of(
        ProblemKind.ATTENTION, query.dtype, tf32, **layouts, boolean=is_boolean, causal=is_causal
    )


def _mask_kind(mask: Tensor | None) -> str:
    if mask is None:
        return "none"
    return "boolean" if mask.dtype == torch.bool else "additive"


def _as_4d(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())]


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if statically_known_true(tensor.stride(-1) == 1) else tensor.contiguous()


def _strides(tensor: Tensor) -> list[Size]:
    """Returns the tensor's strides, with 0 for each axis that broadcasts."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [0 if statically_known_true(size == 1) else stride for size, stride in axes]
