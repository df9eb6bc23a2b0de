"""Finds which of a decoder's layers are of one kind, so that only the first of each kind need be traced.

The decoder is run once, and every call of PyTorch within each layer is recorded. Two layers are of one kind
if they have the same settings and make the same calls, each on its own inputs and its own weights. So nothing
is assumed from a layer's class, or from the names in a config.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ptekit.frontend.patches import MODULE_FORWARD
from ptekit.frontend.tasks.base.prepared import RepeatedLayer
from ptekit.frontend.tasks.decoders.generator import CallsMade, Generator

_PLAIN_VALUES = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


@dataclass(eq=False)
class _LayerCall:
    """What one call of a layer did."""

    layer: torch.nn.Module
    # These are equal for two layers of one kind.
    steps: list[Hashable] = field(default_factory=list)
    # What each tensor is to the layer, such as its second input or the result of its tenth call.
    roles: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    # The parameters and buffers that it used, in the order of their first use.
    weights: list[torch.Tensor] = field(default_factory=list)
    # Whether it hands on anything but the tensors that it returns, as when later layers reuse its keys.
    has_hidden_results: bool = False
    calls_made: CallsMade | None = None


@torch.no_grad()
def find_repeated_layers(generator: Generator) -> list[RepeatedLayer]:
    """Returns each layer that does just what an earlier one does."""
    with generator.using_compact_caches() as buffers, ExitStack() as stack:
        recorder = _Recorder(generator)
        for layer in dict.fromkeys(_layers_of(generator.model)):
            recording = partial(recorder.call, layer, layer.forward)
            stack.enter_context(MODULE_FORWARD.applied(recording, on=layer))
        with recorder:
            generator.run_briefly()
    times_called = Counter(call.layer for call in recorder.calls)
    first_of_kind: dict[Hashable, _LayerCall] = {}
    repeats = []
    for call in recorder.calls:
        if times_called[call.layer] > 1:
            continue
        first = first_of_kind.setdefault((_settings(call.layer), *call.steps), call)
        if first is not call and not call.has_hidden_results:
            pairs = zip(first.weights, call.weights, strict=True)
            weights = {buffers.get(old, old): buffers.get(new, new) for old, new in pairs}
            skip = partial(setattr, generator, "calls_made", call.calls_made)
            repeats.append(RepeatedLayer(call.layer, first.layer, weights, skip))
    return repeats


class _Recorder(TorchFunctionMode):
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.calls: list[_LayerCall] = []
        self._generator = generator
        self._weights = {*generator.parameters(), *generator.buffers()}
        self._current: _LayerCall | None = None
        # The layer's call that computed each tensor, unless it returned that tensor.
        self._producers = WeakIdKeyDictionary()
        # A number for each other tensor that a layer finds, such as the position.
        self._shared = WeakIdKeyDictionary()
        self._numbers = count()

    def call(self, layer: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a layer's `forward`, and records it. A layer within another is only a part of that one."""
        if self._current:
            return forward(*args, **kwargs)
        call = _LayerCall(layer)
        inputs, structure = tree_flatten((args, kwargs))
        call.steps.append(structure)
        for position, tensor in enumerate(inputs):
            if torch.is_tensor(tensor):
                call.roles.setdefault(tensor, ("input", position))
                call.steps.append((position, *_layout(tensor)))
        self._current = call
        result = forward(*args, **kwargs)
        outputs, structure = tree_flatten(result)
        call.steps += [structure, self._describe(call, outputs)]
        self._current = None
        for output in outputs:
            if torch.is_tensor(output):
                self._producers.pop(output, None)
            elif not isinstance(output, _PLAIN_VALUES):
                call.has_hidden_results = True
        call.calls_made = self._generator.calls_made
        self.calls.append(call)
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        call = self._current
        for operand in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            if (producer := self._producers.get(operand)) not in (None, call):
                producer.has_hidden_results = True
        if call is None:
            return func(*args, **kwargs)
        operands = self._describe(call, (args, kwargs))
        result = func(*args, **kwargs)
        for position, tensor in enumerate(tree_leaves(result)):
            if torch.is_tensor(tensor) and tensor not in call.roles:
                call.roles[tensor] = "result", len(call.steps), position
                self._producers[tensor] = call
        call.steps.append((func, operands, self._describe(call, result)))
        return result

    def _describe(self, call: _LayerCall, value: Any) -> Hashable:
        """Returns what a value is to a layer. An object of an unknown type is like no other."""
        if isinstance(value, torch.Tensor):
            if value not in call.roles:
                call.roles[value] = self._role_of_new(call, value)
            return call.roles[value]
        if isinstance(value, slice):
            return slice, self._describe(call, (value.start, value.stop, value.step))
        if isinstance(value, Mapping):
            return self._describe(call, list(value.items()))
        if isinstance(value, list | tuple):
            return tuple(self._describe(call, item) for item in value)
        # The type tells 1 from 1.0, which promote differently.
        return (type(value), value) if isinstance(value, _PLAIN_VALUES) else object()

    def _role_of_new(self, call: _LayerCall, tensor: torch.Tensor) -> Hashable:
        if tensor in self._weights:
            call.weights.append(tensor)
            return "weight", len(call.weights), *_layout(tensor)
        return "shared", self._shared.setdefault(tensor, next(self._numbers))


def _layers_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields the members of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList):
            yield child
        else:
            yield from _layers_of(child)


def _layout(tensor: torch.Tensor) -> Sequence[Hashable]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()


def _settings(layer: torch.nn.Module) -> Hashable:
    """Returns the class and the plain attributes of each of a layer's modules, but for the layer's number.

    They tell apart layers that differ only on more tokens than the recorded call has.
    """
    settings: list[Any] = []
    for path, module in layer.named_modules():
        attributes = [
            (name, value)
            for name, value in vars(module).items()
            if isinstance(value, _PLAIN_VALUES) and not (type(value) is int and "layer" in name)
        ]
        settings.append((path, type(module), *attributes))
    return tuple(settings)
