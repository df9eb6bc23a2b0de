"""Precomputes a model's rotary tables, and replaces its rotation with one operator where the two agree."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ptekit.exir_ext.decoder_operators import rotary_rows, rotate, rows_at
from ptekit.frontend.patches import ROTARY_EMBEDDING
from ptekit.frontend.tasks.decoders.rescaling import Waves, learn_rescaling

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
        # The lengths of text beyond which some of the angles change.
        self.rescaled_beyond: list[int] = []

    def add(self, settings: Any, **tables: torch.Tensor) -> None:
        number = self.numbers.setdefault(repr(settings), len(self.numbers))
        for name, table in tables.items():
            self.register_buffer(f"{name}_{number}", table.contiguous())

    def forward(
        self, x: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        number = self.numbers[repr((args, kwargs))]
        count = position_ids.shape[1]

        def rows_of(name: str) -> torch.Tensor:
            return rows_at(getattr(self, f"{name}_{number}"), self.position, count)

        if hasattr(self, f"cos_{number}"):
            return rows_of("cos")[None], rows_of("sin")[None]
        waves = rotary_rows(getattr(self, f"inv_freq_{number}"), self.position, count)
        scale = rows_of("inv_freq_scales")[-1]
        return tuple((wave * scale).to(x.dtype)[None] for wave in waves)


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

    @property
    def rescaled_beyond(self) -> int | None:
        """The length of text beyond which the angles change, if the context is longer than that."""
        return min((length for tables in self._tables for length in tables.rescaled_beyond), default=None)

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
            _add_tables(tables, module, call, context)
    return tables


def _add_tables(tables: Tables, module: torch.nn.Module, call: _Call, context: int) -> None:
    """Repeats a call over the whole context, or for each length of text if its angles change with that."""
    fresh_copy = partial(Waves, module, call.settings)
    cos, sin = fresh_copy().at(torch.arange(context))
    first_rows = call.result[0][0]
    if torch.allclose(cos[: len(first_rows)], first_rows[:context], rtol=0, atol=1e-6):
        tables.add(call.settings, cos=cos, sin=sin)
        return
    rescaling = learn_rescaling(fresh_copy, context)
    # The names keep them in float32, like transformers' own frequencies.
    tables.add(call.settings, inv_freq=rescaling.frequencies, inv_freq_scales=rescaling.scales)
    tables.rescaled_beyond.append(rescaling.beyond)
