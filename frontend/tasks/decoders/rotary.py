"""Precomputes a model's rotary tables, and gives its rotation to one operator where that is the same."""

import inspect
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch

from ptekit.exir_ext.decoder_operators import rotate, rows_at
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.patches import ROTARY_EMBEDDING

# transformers gives each architecture a function of this name.
_ROTATION = "apply_rotary_pos_emb"


class Tables(torch.nn.Module):
    """Stands in for a module that gives cosines and sines for positions."""

    def __init__(self) -> None:
        super().__init__()
        # For each of the other arguments that it is called with, such as the type of a layer.
        self.numbers: dict[str, int] = {}
        self.position: Any = None

    def add(self, settings: Any, cos: torch.Tensor, sin: torch.Tensor) -> None:
        number = self.numbers.setdefault(repr(settings), len(self.numbers))
        self.register_buffer(f"cos_{number}", cos[0].contiguous())
        self.register_buffer(f"sin_{number}", sin[0].contiguous())

    def forward(
        self, _: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        number = self.numbers[repr((args, kwargs))]
        tables = (getattr(self, f"{name}_{number}") for name in ("cos", "sin"))
        return tuple(rows_at(table, self.position, position_ids.shape[1])[None] for table in tables)


class Rotary:
    """It changes the model. `run` calls that on a few tokens from position 0."""

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module, run: Callable[[], object], context: int) -> None:
        homes = dict.fromkeys(sys.modules[type(module).__module__] for module in model.modules())
        agreements: dict[Any, list[bool]] = {home: [] for home in homes if hasattr(home, _ROTATION)}
        calls: dict[str, list[tuple[Any, Any, Any]]] = {}
        with ExitStack() as stack:
            for home, found in agreements.items():
                stack.enter_context(
                    ROTARY_EMBEDDING.applied(_compared(getattr(home, _ROTATION), found), on=home)
                )
            for path, module in model.named_modules():
                if list(inspect.signature(module.forward).parameters)[1:2] == ["position_ids"]:
                    stack.enter_context(_recording(module, calls.setdefault(path, [])))
            run()
        self._homes = [home for home, found in agreements.items() if found and all(found)]
        self._tables = []
        for path, own in calls.items():
            if own and all(_gives_tables(*call) for call in own):
                self._tables.append(_tabulated(model.get_submodule(path), own, context))
                model.set_submodule(path, self._tables[-1])

    @contextmanager
    def at(self, position: torch.Tensor) -> Iterator[None]:
        with ExitStack() as stack:
            for tables in self._tables:
                tables.position = position
                stack.callback(setattr, tables, "position", None)
            for home in self._homes:
                stack.enter_context(ROTARY_EMBEDDING.applied(_rotate, on=home))
            yield


def _rotate(query: Any, key: Any, cos: Any, sin: Any) -> Any:
    return rotate(query, key, cos[0], sin[0])


def _compared(original: Callable[..., Any], agreements: list[bool]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        expected = original(*args, **kwargs)
        try:
            torch.testing.assert_close(_rotate(*args, **kwargs), expected)
        except (AssertionError, IndexError, RuntimeError, TypeError):
            agreements.append(False)
        else:
            agreements.append(True)
        return expected

    return both


def _recording(module: torch.nn.Module, calls: list[Any]) -> Any:
    def record(_: Any, args: Any, kwargs: Any, result: Any) -> None:
        others = dict(kwargs)
        positions = args[1] if len(args) > 1 else others.pop("position_ids", None)
        calls.append((positions, (args[2:], others), result))

    return module.register_forward_hook(record, with_kwargs=True)


def _gives_tables(positions: Any, _: Any, result: Any) -> bool:
    if not (torch.is_tensor(positions) and isinstance(result, tuple) and len(result) == 2):
        return False
    return positions.equal(torch.arange(positions.shape[-1])[None]) and all(
        torch.is_tensor(x) and x.dtype == torch.float32 and x.shape[:-1] == positions.shape for x in result
    )


def _tabulated(module: torch.nn.Module, calls: list[tuple[Any, Any, Any]], context: int) -> Tables:
    tables = Tables()
    for positions, settings, result in calls:
        if repr(settings) not in tables.numbers:
            tables.add(settings, *_steady_tables(module, settings, context, result[0], positions.shape[1]))
    return tables


def _steady_tables(module: torch.nn.Module, settings: Any, context: int, first_rows: Any, count: int) -> Any:
    """Some modules stretch all their angles once a text is long, which would outdate the keys in a cache."""

    def up_to(length: int) -> Any:
        return deepcopy(module)(torch.empty(0), torch.arange(length)[None], *settings[0], **settings[1])

    def has_changed(length: int) -> bool:
        return not torch.allclose(up_to(length)[0][:, :count], first_rows, rtol=0, atol=1e-6)

    if has_changed(context):
        most = bisect_left(range(context), True, lo=count, key=has_changed) - 1
        raise Refusal(f"its rotary angles change beyond {most} tokens, so give a context of {most} or less")
    return up_to(context)
