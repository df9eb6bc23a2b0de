"""Intercepts the guards that PyTorch would record on dynamic sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import FrameSummary
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptekit.exir_ext.patches.patch import Patch
from ptekit.exir_ext.torch_internals import SLoc

EVALUATE_EXPR = Patch(
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_expr",
    reason="A recorded guard shrinks a range or fixes a size in every program that shares the ShapeEnv. "
    "`suppress_guards` avoids that, but does not say which guards it dropped.",
    reviewed="45db43467c3c",
)
SET_REPLACEMENT = Patch(
    "torch.fx.experimental.symbolic_shapes:ShapeEnv._set_replacement",
    reason="If a function of PyTorch fixes a size, it records that function's line, and not the model's.",
    reviewed="4e295501e5df",
)


@contextmanager
def guards_diverted(environment: ShapeEnv, listener: Callable[[sympy.Basic], None]) -> Iterator[None]:
    """Passes each assumption about the inputs' sizes to `listener`, instead of recording it as a guard."""
    evaluate = environment.evaluate_expr

    def diverted(formula: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        symbols = formula.free_symbols
        if not symbols or not symbols <= environment.backed_var_to_val.keys():
            return evaluate(formula, *args, **kwargs)
        with environment.suppress_guards():
            value = evaluate(formula, *args, **kwargs)
        if isinstance(formula, sympy.Expr):
            listener(sympy.Eq(formula, value))
        else:
            listener(formula if value else sympy.Not(formula))
        return value

    with EVALUATE_EXPR.applied(diverted, on=environment):
        yield


@contextmanager
def fixed_sizes_located(locate: Callable[[], FrameSummary | None]) -> Iterator[None]:
    """Makes PyTorch record the frame that `locate` returns as the place where a size was fixed."""
    set_replacement = SET_REPLACEMENT.original()

    def located(environment: ShapeEnv, symbol: sympy.Symbol, value: sympy.Expr, reason: str) -> None:
        if value.is_number and symbol not in environment.replacements_slocs and (frame := locate()):
            environment.replacements_slocs[symbol] = SLoc(frame, None)
        set_replacement(environment, symbol, value, reason)

    with SET_REPLACEMENT.applied(located):
        yield
