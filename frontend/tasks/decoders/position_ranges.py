"""Traces ranges that start at a cache's length, which is a tensor here and a number in transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SUMS = (Tensor.add, Tensor.__add__, Tensor.__radd__)


class PositionRanges(TorchFunctionMode):
    """Computes `arange(start, start + count)` and `x[:, start : start + count]` from `arange(count)`.

    Tracing would otherwise read both ends as numbers, and lose the fact that they are `count` apart.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each sum of a single number in a tensor and a size, those two.
        self._terms: dict[Tensor, tuple[Tensor, Any]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.arange and len(args) == 2 and (positions := self._range(*args)) is not None:
            return positions.to(kwargs.get("dtype") or positions.dtype)
        if func is Tensor.__getitem__ and (rows := self._sliced(*args)) is not None:
            return rows
        result = func(*args, **kwargs)
        if func in _SUMS and not kwargs and isinstance(args[1], int | torch.SymInt) and args[0].dim() <= 1:
            self._terms[result] = args
        return result

    def _range(self, start: Any, end: Any) -> Tensor | None:
        terms = self._terms.get(end) if isinstance(end, Tensor) else None
        if terms is None or terms[0] is not start:
            return None
        return torch.arange(terms[1], device=start.device) + start

    def _sliced(self, x: Tensor, index: Any) -> Tensor | None:
        """Returns `x[index]` if that takes such a range of one axis, and all of the axes before it."""
        *whole_axes, last = index if isinstance(index, tuple) and index else (index,)
        if not all(isinstance(part, slice) and part.step is None for part in (*whole_axes, last)):
            return None
        if any(part.start is not None or part.stop is not None for part in whole_axes):
            return None
        positions = self._range(last.start, last.stop)
        return None if positions is None else x.index_select(len(whole_axes), positions)
