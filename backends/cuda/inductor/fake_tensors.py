"""Fake CUDA tensors for a partition's inputs and weights, with size symbols of their own.

Inductor records guards on the symbols that it sees, and those must not reach the caller's program.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ptekit.backends.cuda.computation import GPU
from ptekit.backends.cuda.operators.sizes import Size, dynamic_sizes, example_size, size_range
from ptekit.exir_ext.torch_internals import FakeTensorMode, constant_source, environment_of
from ptekit.exir_ext.verdict import require

# PyTorch specializes a size of 0 or 1, so a symbol starts here.
_SMALLEST_DYNAMIC_SIZE = 2


class FakeTensors:
    """Makes the fake tensors of one compile, in a ShapeEnv of their own."""

    def __init__(
        self,
        input_shapes: Iterable[Iterable[Size]],
        fixed_sizes: Mapping[sympy.Symbol, int] | None = None,
        typical_sizes: Mapping[sympy.Symbol, int] | None = None,
    ) -> None:
        """The last two arguments are the fields of a `Computation` that have these names."""
        self._typical = typical_sizes or {}
        self._fixed = {symbol: sympy.Integer(value) for symbol, value in (fixed_sizes or {}).items()}
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._original_sizes = dynamic_sizes(input_shapes)
        bare_symbols = {formula for formula in self._original_sizes if formula.is_Symbol}
        # The library reads each symbol off an input's shape. So `2 * n` without `n` becomes a symbol itself.
        self._symbols = {
            formula: self._new_symbol(f"size_{number}", size)
            for number, (formula, size) in enumerate(self._original_sizes.items())
            if formula not in self._fixed and (formula.is_Symbol or not formula.free_symbols <= bare_symbols)
        }

    def tensor(self, shape: Iterable[Size], dtype: torch.dtype | None, **settings: Any) -> torch.Tensor:
        """Returns a fake tensor on the GPU, given a shape in the original program's symbols."""
        with self._mode:
            return torch.empty([self._size(size) for size in shape], dtype=dtype, device=GPU, **settings)

    def require_no_assumptions(self) -> None:
        """Raises a Refusal if Inductor added a guard that may fail, since compiled code checks none."""
        for formula, symbol in self._symbols.items():
            is_fixed = self._environment.replace(symbol).is_number
            require(not is_fixed, f"Inductor would fix the dynamic size {formula} at its example value")
        originals = {symbol: formula for formula, symbol in self._symbols.items()}
        for guard in self._environment.guards:
            if guard.expr.free_symbols <= originals.keys():
                assumption = guard.expr.xreplace(originals)
                require(self._holds(assumption), f"Inductor would assume {assumption} of the dynamic sizes")

    def _holds(self, assumption: sympy.Basic) -> bool:
        """Tests an assumption at and near the ends of each range, wherever the program's own guards hold."""
        original = environment_of(next(iter(self._original_sizes.values())))
        symbols = sorted(assumption.free_symbols, key=str)
        samples = []
        for symbol in symbols:
            low = max(_SMALLEST_DYNAMIC_SIZE, original.var_to_range[symbol].lower)
            high = original.var_to_range[symbol].upper
            samples.append({low, min(low + 1, high), max(high - 1, low), high})
        for values in itertools.product(*samples):
            point = dict(zip(symbols, map(sympy.Integer, values), strict=True))
            if assumption.xreplace(point) != sympy.false:
                continue
            if all(guard.expr.xreplace(point) != sympy.false for guard in original.guards):
                return False
        return True

    def _new_symbol(self, name: str, like: torch.SymInt) -> sympy.Symbol:
        lower, upper = size_range(like)
        example = max(_SMALLEST_DYNAMIC_SIZE, self._typical.get(like.node.expr, example_size(like)))
        symbol = self._environment.create_symbol(example, constant_source(name), DimDynamic.DYNAMIC)
        self._environment.constrain_symbol_range(
            symbol, int(max(_SMALLEST_DYNAMIC_SIZE, lower)), int(max(example, upper))
        )
        return symbol

    def _size(self, size: Size) -> Any:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        formula = size.node.expr.xreplace(self._symbols | self._fixed)
        if formula.is_number:
            return int(formula)
        return self._environment.create_symintnode(formula, hint=None)
