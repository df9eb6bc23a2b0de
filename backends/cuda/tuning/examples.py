"""Builds, from a signature, a model that makes just that call, so that its tiles can be timed."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.exir_ext.decoder_operators import attend
from ptekit.exir_ext.encodings.operators import dequantize


class _Example(NamedTuple):
    # It takes the inputs, and then the weights.
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor | None] = ()


class _OneCall(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor], weights: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.function = function
        self.names = [f"weight_{number}" for number in range(len(weights))]
        for name, weight in zip(self.names, weights, strict=True):
            self.register_buffer(name, weight)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *(getattr(self, name) for name in self.names))


def example_model(signature: Signature) -> tuple[torch.nn.Module, tuple[Tensor, ...]]:
    """Returns a module whose one call has this signature, and its inputs. The values are seeded."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        example = _EXAMPLES[signature.kind](signature)
    return _OneCall(example.function, example.weights).eval(), tuple(example.inputs)


def _random(signature: Signature, *shape: int) -> Tensor:
    return torch.randn(shape).to(signature.dtype)


def _random_bias(signature: Signature, size: int) -> Tensor | None:
    return _random(signature, size) if signature.number("bias") else None


def _random_storage(signature: Signature, operand: str) -> Tensor:
    """Returns a flat tensor that is just long enough for the operand's shape and strides."""
    axes = zip(signature.numbers[operand], signature.numbers[f"{operand}_strides"], strict=True)
    last_offset = sum((size - 1) * stride for size, stride in axes)
    return _random(signature, last_offset + 1)


def _view(signature: Signature, operand: str, storage: Tensor) -> Tensor:
    """Views flat storage with the shape and strides that the operand has in the user's model."""
    return storage.as_strided(signature.numbers[operand], signature.numbers[f"{operand}_strides"])


def _matmul(signature: Signature) -> _Example:
    right_shape = signature.numbers["right"]
    is_batched = len(right_shape) != 2

    def matmul(left_storage: Tensor, right_storage: Tensor, bias: Tensor | None) -> Tensor:
        left = _view(signature, "left", left_storage)
        right = _view(signature, "right", right_storage)
        if bias is None:
            return torch.bmm(left, right) if is_batched else torch.mm(left, right)
        return torch.baddbmm(bias, left, right) if is_batched else torch.addmm(bias, left, right)

    inputs = [_random_storage(signature, "left"), _random_storage(signature, "right")]
    return _Example(matmul, inputs, [_random_bias(signature, right_shape[-1])])


def _convolution(signature: Signature) -> _Example:
    """Builds a convolution whose input and output have their channels last, as the kernel's do."""
    numbers = signature.numbers
    batch, channels, *spatial = numbers["image"]
    convolve = F.conv2d if len(spatial) == 2 else F.conv3d

    def convolution(image: Tensor, weight: Tensor) -> Tensor:
        result = convolve(
            image.movedim(-1, 1),
            weight,
            stride=numbers["stride"],
            padding=numbers["padding"],
            groups=signature.number("groups"),
        )
        return result.movedim(1, -1)

    image = _random(signature, batch, *spatial, channels)
    return _Example(convolution, [image], [_random(signature, *numbers["weight"])])


def _attention(signature: Signature) -> _Example:
    operands = [name for name in ("query", "key", "value", "mask") if name in signature.numbers]
    inputs = [_random_storage(signature, name) for name in operands]
    if signature.number("boolean"):
        # Most of the mask is true.
        inputs[-1] = inputs[-1] > -1

    def attention(*storages: Tensor) -> Tensor:
        views = {name: _view(signature, name, flat) for name, flat in zip(operands, storages, strict=True)}
        result = F.scaled_dot_product_attention(
            views["query"],
            views["key"],
            views["value"],
            views.get("mask"),
            is_causal=bool(signature.number("causal")),
            enable_gqa=views["key"].shape[1] < views["query"].shape[1],
        )
        return result.transpose(1, 2)

    return _Example(attention, inputs)


def _cached_attention(signature: Signature) -> _Example:
    """Builds the attention of one token at the end of the KV cache."""
    keys = _random(signature, *signature.numbers["keys"])
    values = _random(signature, *signature.numbers["values"])
    _, context, heads, head_size = keys.shape
    query = _random(signature, 1, 1, heads * signature.number("group"), head_size)

    def attention(*inputs: Tensor) -> Tensor:
        window = signature.number("window")
        return attend(
            *inputs, count=1, is_causal=True, scale=head_size**-0.5, window=window, cap=0.0, bias=None
        )

    return _Example(attention, [query, keys, values, torch.tensor([context - 1])])


def _gemv(signature: Signature) -> _Example:
    n, k = signature.numbers["weight"]
    row_stride, _ = signature.numbers["strides"]
    x = _random(signature, 1, k)
    bias = _random_bias(signature, n)
    if signature.number("bits"):
        return _quantized_gemv(signature, x, bias)
    if row_stride == k:
        return _Example(F.linear, [x], [_random(signature, n, k), bias])

    def transposed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return x @ weight if bias is None else torch.addmm(bias, x, weight)

    return _Example(transposed_linear, [x], [_random(signature, k, n), bias])


def _quantized_gemv(signature: Signature, x: Tensor, bias: Tensor | None) -> _Example:
    n, k = signature.numbers["weight"]
    row_stride, _ = signature.numbers["strides"]
    bits = signature.number("bits")
    groups = signature.number("groups")

    def linear(
        x: Tensor, values: Tensor, scales: Tensor | None, zeros: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        weight = dequantize(values, scales, zeros, [n, k], is_transposed=False, dtype=x.dtype)
        return F.linear(x, weight, bias)

    integers = torch.randint(-128, 128, (n, row_stride), dtype=torch.int8)
    values = {4: integers.view(torch.uint8), 8: integers, 16: integers.half() / 128}[bits]
    scales = torch.rand(n, groups) / 2**bits if groups else None
    zeros = torch.randn(n, groups) if signature.number("zeros") else None
    return _Example(linear, [x], [values, scales, zeros, bias])


_EXAMPLES: Mapping[ProblemKind, Callable[[Signature], _Example]] = {
    ProblemKind.MATMUL: _matmul,
    ProblemKind.GEMV: _gemv,
    ProblemKind.CONVOLUTION: _convolution,
    ProblemKind.ATTENTION: _attention,
    ProblemKind.CACHED_ATTENTION: _cached_attention,
}
