"""A library's tiled calls as problems to tune, each with a model that makes just that call."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.cuda.library import Manifest, Tiled
from ptekit.backends.cuda.signatures import Kind, Signature
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tiles import candidates
from ptekit.exir_ext.decoder_operators import attend
from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.tuning import BY_RULE, Problem, Table, record_problem

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 4e-3
# A function of the inputs and then the weights, those inputs, and those weights.
Example = tuple[Callable[..., torch.Tensor], list[torch.Tensor], list[torch.Tensor | None]]


def record_problems(manifest: Manifest, target: Target, table: Table) -> list[str]:
    """Returns warnings of where the table was not followed."""
    choices, warnings = dict(table.choices), []
    for tiled in manifest.problems:
        chosen, problem = (
            choices.get(tiled.problem.key),
            _to_tune(tiled, target, choices.get(tiled.problem.key)),
        )
        for _ in range(tiled.launches):
            record_problem(problem)
        if chosen not in (None, tiled.form):
            warnings.append(
                f"the tuned tile {chosen} does not suit {problem.key} on {target}, so the rules chose"
            )
    if lacking := [each.problem.key for each in manifest.problems if each.problem.key not in choices]:
        warnings.append(
            f"the tuning table lacks {len(lacking)} of {len(manifest.problems)} problems, "
            f"such as {lacking[0]}, so the rules chose their tiles"
        )
    return warnings


def _to_tune(tiled: Tiled, target: Target, chosen: str | None) -> Problem:
    problem, signature = tiled.problem, Signature.parse(tiled.problem.key)
    # The rule's tile needs no second name, and one that was chosen in vain does not fit.
    omitted = (tiled.tile, chosen) if tiled.form == BY_RULE else ()
    taps = math.prod(signature.numbers["weight"][2:]) if signature.kind is Kind.CONVOLUTION else 1
    return Problem(
        problem.key,
        [BY_RULE, *(name for name in candidates(problem, target) if name not in omitted)],
        2 * problem.batch * problem.m * problem.n * problem.k * taps * (1 + problem.is_attention),
        partial(_example, signature),
        {"tf32": signature.tf32},
        tolerance=_TF32_TOLERANCE if signature.tf32 else _TOLERANCES[signature.dtype],
        is_one_program=True,
    )


class _OneCall(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], weights: list[torch.Tensor | None]) -> None:
        super().__init__()
        self.function, self.names = function, [f"weight_{number}" for number in range(len(weights))]
        for name, weight in zip(self.names, weights, strict=True):
            self.register_buffer(name, weight)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs, *(getattr(self, name) for name in self.names))


def _example(signature: Signature) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        function, inputs, weights = _EXAMPLES[signature.kind](signature)
    return _OneCall(function, weights).eval(), tuple(inputs)


def _random(signature: Signature, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(signature.dtype)


def _strided(
    signature: Signature, *names: str
) -> tuple[list[torch.Tensor], Callable[..., list[torch.Tensor]]]:
    """Flat storage for these operands, and the function that views it as the model does."""
    layouts = [(signature.numbers[name], signature.numbers[f"{name}_strides"]) for name in names]
    ends = (sum((size - 1) * step for size, step in zip(*layout, strict=True)) for layout in layouts)
    return [_random(signature, end + 1) for end in ends], lambda *flat: [
        storage.as_strided(*layout) for storage, layout in zip(flat, layouts, strict=True)
    ]


def _product(signature: Signature) -> Example:
    storage, viewed = _strided(signature, "left", "right")
    shape = signature.numbers["right"]

    def product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        plain, biased = (torch.mm, torch.addmm) if len(shape) == 2 else (torch.bmm, torch.baddbmm)
        return plain(*viewed(left, right)) if bias is None else biased(bias, *viewed(left, right))

    return product, storage, [_random(signature, shape[-1]) if signature.number("bias") else None]


def _convolution(signature: Signature) -> Example:
    numbers = signature.numbers
    batch, channels, *area = numbers["image"]

    def convolution(image: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        settings = numbers["stride"], numbers["padding"], 1, signature.number("groups")
        function = F.conv2d if len(area) == 2 else F.conv3d
        return function(image.movedim(-1, 1), weight, None, *settings).movedim(1, -1)

    return convolution, [_random(signature, batch, *area, channels)], [_random(signature, *numbers["weight"])]


def _attention(signature: Signature) -> Example:
    storage, viewed = _strided(signature, "query", "key", "value", *["mask"] * ("mask" in signature.numbers))
    if signature.number("boolean"):
        storage[-1] = storage[-1] > -1

    def attention(*flat: torch.Tensor) -> torch.Tensor:
        query, key, value, *mask = viewed(*flat)
        settings: dict[str, Any] = {
            "is_causal": bool(signature.number("causal")),
            "enable_gqa": key.shape[1] < query.shape[1],
        }
        return F.scaled_dot_product_attention(
            query, key, value, next(iter(mask), None), **settings
        ).transpose(1, 2)

    return attention, storage, []


def _cached_attention(signature: Signature) -> Example:
    """One token, at the end of the cache."""
    caches = [_random(signature, *signature.numbers[name]) for name in ("keys", "values")]
    _, context, heads, size = caches[0].shape
    query = _random(signature, 1, 1, heads * signature.number("group"), size)
    settings = 1, True, size**-0.5, signature.number("window"), 0.0, None
    return lambda *inputs: attend(*inputs, *settings), [query, *caches, torch.tensor([context - 1])], []


def _row_product(signature: Signature) -> Example:
    (n, k), (width, _) = signature.numbers["weight"], signature.numbers["strides"]
    x, bias = _random(signature, 1, k), _random(signature, n) if signature.number("bias") else None
    if not (bits := signature.number("bits")):
        if width == k:
            return F.linear, [x], [_random(signature, n, k), bias]
        return (
            lambda x, weight, bias: x @ weight if bias is None else torch.addmm(bias, x, weight),
            [x],
            [_random(signature, k, n), bias],
        )

    def linear(x: torch.Tensor, values: Any, scales: Any, zeros: Any, bias: Any) -> torch.Tensor:
        return F.linear(x, dequantize(values, scales, zeros, [n, k], False, x.dtype), bias)

    integers = torch.randint(-128, 128, (n, width), dtype=torch.int8)
    values = {4: integers.view(torch.uint8), 8: integers, 16: integers.half() / 128}[bits]
    shape = n, signature.number("groups")
    scales = torch.rand(shape) / 2**bits if shape[1] else None
    return linear, [x], [values, scales, torch.randn(shape) if signature.number("zeros") else None, bias]


_EXAMPLES: Mapping[Kind, Callable[[Signature], Example]] = {
    Kind.PRODUCT: _product,
    Kind.ROW_PRODUCT: _row_product,
    Kind.CONVOLUTION: _convolution,
    Kind.ATTENTION: _attention,
    Kind.CACHED_ATTENTION: _cached_attention,
}
