"""Runs eager PyTorch with a program's approximations, to measure their effect on a model."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.payload_facts import FLOAT16, INT8_ARITHMETIC, INT8_INPUTS, TANH_GELU, TF32
from ptekit.frontend.eager.running import is_plain_tensor
from ptekit.frontend.execution.comparison import is_ordinary

# The mantissa bits that are kept. Each dtype gives up a few, to account for sums taken in another order.
_BITS_BY_DTYPE = {torch.float32: 20, torch.float16: 9, torch.bfloat16: 6}
_BITS_BY_APPROXIMATION = {FLOAT16: 10, TF32: 10}
# Any other approximation ranks as finer than those above, and as coarser than float32.
_BITS_OF_OTHER_APPROXIMATIONS = 11
# This is one bit more than fp16 has, since eager stores more intermediate results than a GPU does.
_BITS_WHEN_TRUNCATING = 11
_FLOAT32_BITS = 23
_SMALLEST_FP16 = 2.0**-24
_HASH_MULTIPLIER = 506_952_113

# The approximations that `Approximating` can emulate.
EMULATED = (*_BITS_BY_APPROXIMATION, TANH_GELU, INT8_INPUTS, INT8_ARITHMETIC)
# For each matmul, by its name, the position of the input that comes before its weight.
_INPUT_POSITIONS = {"linear": 0, "quantized_linear": 0, "matmul": 0, "mm": 0, "addmm": 1}
# Integer kernels round their bias and their multipliers. That moves a result by less than this share.
_INT8_ARITHMETIC_ERROR = 2.0**-8
_GELUS = (torch.nn.functional.gelu, torch.ops.aten.gelu.default, torch.ops.aten.gelu_.default)
_TOP_K = (torch.topk, torch.Tensor.topk, torch.ops.aten.topk.default)
_QUANTIZING_FUNCTION = re.compile(r"(quantize_per_|quantize_affine|round_to_grid)")
# A sum of quantized values often falls exactly between two steps. So the runs with these seeds scale what
# is about to be quantized, and each lands on one side.
_TIE_BREAKERS = {0: 1 - 2.0**-18, 1: 1 + 2.0**-18}


def coarsest(dtypes: Iterable[torch.dtype], approximations: Collection[str]) -> str:
    """Returns the name of the dtype or approximation that keeps the fewest mantissa bits."""
    bits = {
        dtype_name(dtype): _BITS_BY_DTYPE[dtype]
        for dtype in (torch.float32, *dtypes)
        if dtype in _BITS_BY_DTYPE
    }
    for name in approximations:
        bits[name] = _BITS_BY_APPROXIMATION.get(name, _BITS_OF_OTHER_APPROXIMATIONS)
    return min(bits, key=bits.__getitem__)


def rounds_activations(module: torch.nn.Module) -> bool:
    """Says whether a module is a graph that quantizes tensors to integer grids."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    return any(_QUANTIZING_FUNCTION.match(getattr(node.target, "__name__", "")) for node in nodes)


def _truncated(x: torch.Tensor) -> torch.Tensor:
    """Rounds toward zero, by clearing the low bits of the mantissa."""
    step = 1 << (_FLOAT32_BITS - _BITS_WHEN_TRUNCATING)
    bits = x.float().view(torch.int32)
    return (bits & -step).view(torch.float32).where(is_ordinary(x), x)


class Approximating(TorchFunctionMode):
    """A mode that rounds every result and every parameter, up or down as the seed decides.

    With `toward_zero`, results are truncated instead, as some drivers do.
    """

    def __init__(self, approximations: Collection[str], seed: int, *, toward_zero: bool = False) -> None:
        super().__init__()
        self._approximations = approximations
        self._seed = seed
        self._toward_zero = toward_zero
        self._max_bits = min(
            (_BITS_BY_APPROXIMATION.get(name, _FLOAT32_BITS) for name in approximations),
            default=_FLOAT32_BITS,
        )
        # The rounded copy of each parameter, by the parameter's id.
        self._rounded_parameters: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _GELUS and TANH_GELU in self._approximations:
            args = args[:1]
            kwargs = {"approximate": "tanh"}
        if _QUANTIZING_FUNCTION.match(getattr(func, "__name__", "")) and args and self._seed in _TIE_BREAKERS:
            args = (args[0] * _TIE_BREAKERS[self._seed], *args[1:])
        args = self._as_int8_kernels_see(getattr(func, "__name__", "").partition(".")[0], args)
        given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        args, kwargs = tree_map_only(torch.nn.Parameter, self._rounded_parameter, (args, kwargs))
        result = self._top_k(*args, **kwargs) if args and func in _TOP_K else func(*args, **kwargs)
        # A result that aliases an argument is left alone.
        argument_storages = {storage_of(leaf) for leaf in (*given, *tree_leaves((args, kwargs)))}
        for leaf in filter(torch.is_tensor, tree_leaves(result)):
            if storage_of(leaf) not in argument_storages and leaf.dtype in _BITS_BY_DTYPE:
                leaf.copy_(_truncated(leaf) if self._toward_zero else self.rounded(leaf))
        return result

    def _top_k(
        self, x: torch.Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any
    ) -> torch.return_types.topk:
        """Computes `topk` with equal elements in a seeded order, since PyTorch promises none."""
        if not x.dim():
            return x.topk(k, dim, *args, **kwargs)
        order = torch.randperm(x.shape[dim], generator=torch.Generator().manual_seed(self._seed))
        values, indices = x.index_select(dim, order).topk(k, dim, *args, **kwargs)
        return torch.return_types.topk((values, order[indices]))

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """Rounds each element up or down. Equal numbers stay equal, and small integers stay exact."""
        if x.dtype not in _BITS_BY_DTYPE:
            return x
        step = 1 << (_FLOAT32_BITS - min(_BITS_BY_DTYPE[x.dtype], self._max_bits))
        bits = x.float().view(torch.int32)
        # One high bit of a hash of the value and the seed picks the direction.
        rounds_up = ((bits * (2 * self._seed + 1) * _HASH_MULTIPLIER) >> 30) & 1
        rounded = ((bits + rounds_up * (step - 1)) & -step).view(torch.float32)
        if FLOAT16 in self._approximations or x.dtype == torch.float16:
            # Subnormal fp16 numbers have a fixed step.
            on_subnormal_grid = (rounded / _SMALLEST_FP16).round() * _SMALLEST_FP16
            rounded = rounded.where(rounded.abs() >= 1, on_subnormal_grid)
        rounded = rounded.to(x.dtype)
        return rounded.where(is_ordinary(x) & rounded.isfinite(), x)

    def _as_int8_kernels_see(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        """Returns a call's arguments, with the errors that int8 kernels would cause in its input."""
        position = _INPUT_POSITIONS.get(name, 0)
        x = args[position] if len(args) > position + 1 else None
        if not (torch.is_tensor(x) and x.dtype == torch.float32 and x.dim() and x.numel()):
            return args
        if INT8_INPUTS in self._approximations and name in _INPUT_POSITIONS and args[position + 1].dim() == 2:
            # Each row has a grid of its own, which includes zero.
            low, high = x.aminmax(dim=-1, keepdim=True)
            largest_error = (high.clamp(min=0) - low.clamp(max=0)) / 255 / 2
        elif _QUANTIZING_FUNCTION.match(name) and {INT8_INPUTS, INT8_ARITHMETIC} & {*self._approximations}:
            largest_error = x.abs().amax() * _INT8_ARITHMETIC_ERROR
        else:
            return args
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(self._seed)) * 2 - 1
        return (*args[:position], x + noise * largest_error, *args[position + 1 :])

    def _rounded_parameter(self, parameter: torch.Tensor) -> torch.Tensor:
        if self._max_bits == _FLOAT32_BITS or not is_plain_tensor(parameter):
            return parameter
        if id(parameter) not in self._rounded_parameters:
            self._rounded_parameters[id(parameter)] = self.rounded(parameter.detach())
        return self._rounded_parameters[id(parameter)]
