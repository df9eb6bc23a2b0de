"""Runs eager PyTorch with a program's approximations, to learn what they do to this model."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.payload_facts import FLOAT16, TANH_GELU, TF32
from ptekit.frontend.eager.running import is_plain
from ptekit.frontend.execution.comparison import is_ordinary

# The bits of mantissa that are kept. Each dtype gives up a few, to stand for sums taken in another order.
_BITS_BY_DTYPE = {torch.float32: 20, torch.float16: 9, torch.bfloat16: 6}
_BITS_BY_APPROXIMATION = {FLOAT16: 10, TF32: 10}
EMULATED = (*_BITS_BY_APPROXIMATION, TANH_GELU)
_GELUS = (torch.nn.functional.gelu, torch.ops.aten.gelu.default, torch.ops.aten.gelu_.default)
_QUANTIZING = re.compile(r"(quantize_per_|quantize_affine|round_to_grid)")
_FLOAT32_BITS = 23
_SMALLEST_HALF = 2.0**-24


def coarsest(dtypes: Iterable[torch.dtype], approximations: Collection[str]) -> str:
    """The name of what loses most."""
    losses = {
        str(dtype).removeprefix("torch."): _BITS_BY_DTYPE[dtype]
        for dtype in (torch.float32, *dtypes)
        if dtype in _BITS_BY_DTYPE
    }
    losses |= {name: _BITS_BY_APPROXIMATION.get(name, 11) for name in approximations}
    return min(losses, key=losses.__getitem__)


def _shrunk(x: torch.Tensor) -> torch.Tensor:
    """Half as far toward zero as a float16 goes, since eager stores more results than a GPU does."""
    return (
        (x.float().view(torch.int32) & -(1 << _FLOAT32_BITS - 11))
        .view(torch.float32)
        .where(is_ordinary(x), x)
    )


class Approximating(TorchFunctionMode):
    """Rounds every result, and every parameter, up or down as the seed has it."""

    def __init__(self, approximations: Collection[str], seed: int, *, toward_zero: bool = False) -> None:
        super().__init__()
        self._toward_zero = toward_zero
        self._approximations, self._seed = approximations, seed
        self._most_bits = min(
            _BITS_BY_APPROXIMATION.get(name, _FLOAT32_BITS) for name in (*approximations, "")
        )
        self._parameters: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _GELUS and TANH_GELU in self._approximations:
            args, kwargs = args[:1], {"approximate": "tanh"}
        if _QUANTIZING.match(getattr(func, "__name__", "")) and args and self._seed < 2:
            # Sums of steps often fall right between two, so one run takes each side.
            args = (args[0] * (1 + (2 * self._seed - 1) * 2.0**-18), *args[1:])
        given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        args, kwargs = tree_map_only(torch.nn.Parameter, self._parameter, (args, kwargs))
        result = func(*args, **kwargs)
        shared = {storage_of(leaf) for leaf in (*given, *tree_leaves((args, kwargs)))}
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and storage_of(leaf) not in shared and leaf.dtype in _BITS_BY_DTYPE:
                leaf.copy_(_shrunk(leaf) if self._toward_zero else self.rounded(leaf))
        return result

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """Equal numbers stay equal, and small whole ones stay as they are."""
        if x.dtype not in _BITS_BY_DTYPE:
            return x
        step = 1 << (_FLOAT32_BITS - min(_BITS_BY_DTYPE[x.dtype], self._most_bits))
        bits = x.float().view(torch.int32)
        # Up or down by a hash of the value and the seed.
        is_up = ((bits * (2 * self._seed + 1) * 506_952_113) >> 30) & 1
        rounded = ((bits + is_up * (step - 1)) & -step).view(torch.float32)
        if FLOAT16 in self._approximations or x.dtype == torch.float16:
            rounded = rounded.where(rounded.abs() >= 1, (rounded / _SMALLEST_HALF).round() * _SMALLEST_HALF)
        return rounded.to(x.dtype).where(is_ordinary(x) & rounded.to(x.dtype).isfinite(), x)

    def _parameter(self, parameter: torch.Tensor) -> torch.Tensor:
        if self._most_bits == _FLOAT32_BITS or not is_plain(parameter):
            return parameter
        if id(parameter) not in self._parameters:
            self._parameters[id(parameter)] = self.rounded(parameter.detach())
        return self._parameters[id(parameter)]
