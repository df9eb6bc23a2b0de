"""Decompositions of layers: bilinear ones, those that also return statistics, and those on empty tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ptekit.exir_ext.forms.table import decomposes

aten = torch.ops.aten


@decomposes(aten.bilinear.default)
def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, left_width, right_width = weight.shape
    products = F.linear(right.reshape(-1, right_width), weight.flatten(0, 1)).unflatten(1, (outputs, -1))
    result = (products * left.reshape(-1, 1, left_width)).sum(-1).reshape(*left.shape[:-1], outputs)
    return result if bias is None else result + bias


@decomposes(aten.native_layer_norm.default, needs_float32=True)
def _layer_norm(
    x: Tensor, sizes: list[Any], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(range(-len(sizes), 0))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    result = centred * scale if weight is None else centred * scale * weight
    return result if bias is None else result + bias, mean, scale


@decomposes(aten.rrelu_with_noise_functional.default)
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> tuple[Tensor, Tensor]:
    assert not training
    return F.leaky_relu(x, (lower + upper) / 2), noise


def _is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


@decomposes(aten.mm.default, aten.bmm.default)
def _product_of_nothing(left: Tensor, right: Tensor) -> Tensor:
    """Computes a matmul whose sums have no terms. No GPU runtime takes its empty operands."""
    assert _is_empty(left) and _is_empty(right)
    return torch.full((*left.shape[:-1], right.shape[-1]), 0, dtype=left.dtype)


@decomposes(aten.addmm.default)
def _bias_alone(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    zeros = _product_of_nothing(left, right)
    return zeros if beta == 0 else zeros + bias * beta


@decomposes(aten.var.correction)
def _variance_of_nothing(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    assert _is_empty(x) and not dim
    return torch.full([1] * x.dim() if keepdim else [], math.nan, dtype=x.dtype)


@decomposes(aten.var_mean.correction)
def _moments_of_nothing(x: Tensor, *args: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    return _variance_of_nothing(x, *args, **settings), _variance_of_nothing(x, *args, **settings)
