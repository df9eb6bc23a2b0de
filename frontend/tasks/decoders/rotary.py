"""Precomputes a model's rotary tables, and replaces its rotation with one operator where the two agree."""

import inspect
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ptekit.exir_ext.decoder_operators import rotate, rows_at
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.patches import ROTARY_EMBEDDING

# transformers gives each architecture a function of this name.
_ROTATION = "apply_rotary_pos_emb"


class _Call(NamedTuple):
    """A recorded call of a module that may compute rotary tables."""

    positions: Any
    # The positional and keyword arguments that follow the positions.
    settings: tuple[tuple[Any, ...], dict[str, Any]]
    result: Any


class Tables(torch.nn.Module):
    """Replaces a module that computes cosines and sines for positions with a lookup in tables."""

    def __init__(self, replaced: torch.nn.Module) -> None:
        super().__init__()
        # A model may read the module's settings, such as the types of layer that it has angles for.
        for name, value in vars(replaced).items():
            if not (name.startswith("_") or callable(value) or torch.is_tensor(value)):
                setattr(self, name, value)
        # The number of the tables for each `repr` of the other arguments, such as the type of a layer.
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
    """Finds a model's rotary embeddings, and puts `Tables` into the model in their place.

    `run` calls the model on a few tokens from position 0.
    """

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module, run: Callable[[], object], context: int) -> None:
        # For each Python module that defines a rotation, whether each call of it agreed with `rotate`.
        agreements: dict[ModuleType, list[bool]] = {}
        for module in model.modules():
            python_module = sys.modules[type(module).__module__]
            if hasattr(python_module, _ROTATION):
                agreements[python_module] = []
        calls_by_path: dict[str, list[_Call]] = {}
        with ExitStack() as stack:
            for python_module, agreed in agreements.items():
                comparing = _compared(getattr(python_module, _ROTATION), agreed)
                stack.enter_context(ROTARY_EMBEDDING.applied(comparing, on=python_module))
            for path, module in model.named_modules():
                if list(inspect.signature(module.forward).parameters)[1:2] == ["position_ids"]:
                    calls_by_path[path] = []
                    stack.enter_context(_recording(module, calls_by_path[path]))
            run()
        self._patched_modules = [
            python_module for python_module, agreed in agreements.items() if agreed and all(agreed)
        ]
        self._tables: list[Tables] = []
        for path, calls in calls_by_path.items():
            if calls and all(map(_returns_tables, calls)):
                tables = _tabulated(model.get_submodule(path), calls, context)
                self._tables.append(tables)
                model.set_submodule(path, tables)

    @contextmanager
    def at(self, position: torch.Tensor) -> Iterator[None]:
        """Makes calls of the model within the block rotate tokens that start at `position`."""
        with ExitStack() as stack:
            for tables in self._tables:
                tables.position = position
                stack.callback(setattr, tables, "position", None)
            for python_module in self._patched_modules:
                stack.enter_context(ROTARY_EMBEDDING.applied(_rotate, on=python_module))
            yield


def _rotate(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    return rotate(query, key, cos[0], sin[0])


def _compared(original: Callable[..., Any], agreements: list[bool]) -> Callable[..., Any]:
    """Wraps a model's rotation so that each call appends whether `_rotate` gives the same result."""

    def compare(*args: Any, **kwargs: Any) -> Any:
        expected = original(*args, **kwargs)
        try:
            torch.testing.assert_close(_rotate(*args, **kwargs), expected)
        except (AssertionError, IndexError, RuntimeError, TypeError):
            agreements.append(False)
        else:
            agreements.append(True)
        return expected

    return compare


def _recording(module: torch.nn.Module, calls: list[_Call]) -> RemovableHandle:
    def record(_: Any, args: Any, kwargs: Any, result: Any) -> None:
        others = dict(kwargs)
        positions = args[1] if len(args) > 1 else others.pop("position_ids", None)
        calls.append(_Call(positions, (args[2:], others), result))

    return module.register_forward_hook(record, with_kwargs=True)


def _returns_tables(call: _Call) -> bool:
    """Says whether a call took positions from 0 on, and returned two float32 tensors with a row for each."""
    positions, _, result = call
    if not (torch.is_tensor(positions) and isinstance(result, tuple) and len(result) == 2):
        return False
    if not positions.equal(torch.arange(positions.shape[-1])[None]):
        return False
    return all(
        torch.is_tensor(table) and table.dtype == torch.float32 and table.shape[:-1] == positions.shape
        for table in result
    )


def _tabulated(module: torch.nn.Module, calls: list[_Call], context: int) -> Tables:
    tables = Tables(module)
    for call in calls:
        if repr(call.settings) not in tables.numbers:
            cos, sin = _full_tables(module, call, context)
            tables.add(call.settings, cos, sin)
    return tables


def _full_tables(module: torch.nn.Module, call: _Call, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeats a call over the whole context, and returns its cosines and sines.

    It refuses a module that rescales all its angles once a text is long, which would invalidate cached keys.
    """
    args, kwargs = call.settings
    first_rows = call.result[0]
    count = call.positions.shape[1]

    def up_to(length: int) -> tuple[torch.Tensor, torch.Tensor]:
        return deepcopy(module)(torch.empty(0), torch.arange(length)[None], *args, **kwargs)

    def has_changed(length: int) -> bool:
        return not torch.allclose(up_to(length)[0][:, :count], first_rows, rtol=0, atol=1e-6)

    if has_changed(context):
        most = bisect_left(range(context), True, lo=count, key=has_changed) - 1
        raise Refusal(f"its rotary angles change beyond {most} tokens, so give a context of {most} or less")
    return up_to(context)
