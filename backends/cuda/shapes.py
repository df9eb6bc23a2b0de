"""Stand-ins on a CUDA device for a partition's tensors, with size symbols of their own.

Inductor records assumptions about symbols, which must not reach the caller's program.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ptekit.exir_ext.torch_internals import FakeTensorMode, bound_sympy, constant_source
from ptekit.exir_ext.verdict import require

GPU = torch.device("cuda", 0)


def example_size(size: int | torch.SymInt) -> int:
    """A size as it was in the example inputs. Asking adds no guard."""
    if isinstance(size, int):
        return size
    return int(size_range(size)[1] if size.node.hint is None else size.node.hint)


def size_range(size: torch.SymInt) -> tuple[Any, Any]:
    environment: Any = size.node.shape_env
    limits = bound_sympy(size.node.expr, environment.var_to_range)
    return limits.lower, limits.upper


def dynamic_sizes(shapes: Iterable[Iterable[Any]]) -> dict[sympy.Expr, torch.SymInt]:
    """By formula, in order of appearance."""
    sizes = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt))
    return {size.node.expr: size for size in sizes if not size.node.expr.is_number}


class StandIns:
    def __init__(self, input_shapes: Iterable[Iterable[Any]]) -> None:
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._originals = dynamic_sizes(input_shapes)
        plain = {formula for formula in self._originals if formula.is_Symbol}
        # The library reads each symbol off an input's shape. So `2 * n` without `n` is a symbol itself.
        self._symbols = {
            formula: self._new_symbol(f"size_{number}", size)
            for number, (formula, size) in enumerate(self._originals.items())
            if formula.is_Symbol or not formula.free_symbols <= plain
        }

    def tensor(self, shape: Iterable[Any], dtype: torch.dtype | None, **settings: Any) -> torch.Tensor:
        with self._mode:
            return torch.empty([self._size(size) for size in shape], dtype=dtype, device=GPU, **settings)

    def require_no_assumptions(self) -> None:
        """Compiled code checks none of its guards, so each must hold wherever the program's own do."""
        for formula, symbol in self._symbols.items():
            is_fixed = self._environment.replace(symbol).is_number
            require(not is_fixed, f"Inductor would fix the dynamic size {formula} at its example value")
        originals = {symbol: formula for formula, symbol in self._symbols.items()}
        for guard in self._environment.guards:
            if guard.expr.free_symbols <= originals.keys():
                assumption = guard.expr.xreplace(originals)
                require(self._holds(assumption), f"Inductor would assume {assumption} of the dynamic sizes")

    def _holds(self, assumption: Any) -> bool:
        """Tried at and near the ends of each range."""
        source: Any = next(iter(self._originals.values())).node.shape_env
        symbols = sorted(assumption.free_symbols, key=str)
        ends = [
            (max(2, source.var_to_range[symbol].lower), source.var_to_range[symbol].upper)
            for symbol in symbols
        ]
        samples = [{low, min(low + 1, high), max(high - 1, low), high} for low, high in ends]
        premises = [guard.expr for guard in source.guards]
        for values in itertools.product(*samples):
            point = dict(zip(symbols, map(sympy.Integer, values), strict=True))
            if assumption.xreplace(point) == sympy.false and all(
                premise.xreplace(point) != sympy.false for premise in premises
            ):
                return False
        return True

    def _new_symbol(self, name: str, like: torch.SymInt) -> sympy.Symbol:
        lower, upper = size_range(like)
        # An example of 0 or 1 would be taken for a constant.
        example = max(2, example_size(like))
        symbol = self._environment.create_symbol(example, constant_source(name), DimDynamic.DYNAMIC)
        self._environment.constrain_symbol_range(symbol, int(max(2, lower)), int(max(example, upper)))
        return symbol

    def _size(self, size: int | torch.SymInt) -> Any:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        formula = size.node.expr.xreplace(self._symbols)
        return self._environment.create_symintnode(formula, hint=None)
