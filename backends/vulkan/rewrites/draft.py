"""Builds a rule's new calls apart from the graph, so that the driver can still reject them."""

from collections.abc import Iterable
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Operand, State, Tensor, Value, Weight
from ptekit.backends.vulkan.ir.graph import argument_key, merged_debug_handles
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.rewrites.matcher import Matcher
from ptekit.backends.vulkan.rewrites.support import Support

_OPTIONS = VulkanOptions()
# These mark the calls that the rule has not attributed to any call of the graph.
_NO_HANDLES_YET = (-1,)


class Draft(Builder):
    """The builder for one match. The helpers in `ops/` work on it."""

    def __init__(self, matcher: Matcher, root: Call, *, is_in_place: bool) -> None:
        super().__init__(_OPTIONS, matcher.editor.target)
        self.debug_handles = _NO_HANDLES_YET
        self.absorbed_writes: list[Call] = []
        self._matcher = matcher
        self._root = root
        self._is_in_place = is_in_place
        if Support.DYNAMIC_SIZES in matcher.supports:
            self._learn_sizes_of_inputs()

    def like(self, call: Call, **changes: Any) -> Tensor:
        """Calls the same kernel as `call`, with the same arguments apart from `changes`."""
        old = call.result
        new = self.call(call.name, *(call.args | changes).values(), dtype=old.dtype)
        if not old.is_static and new.bounds == old.bounds and _keeps_input_shapes(call, changes):
            # Other calls know a dynamic size by PyTorch's formula, which may differ from the kernel's.
            new.shape = old.shape
        return new

    def attribute_to(self, *calls: Call) -> None:
        """Gives the next new calls the debug handles of these calls, for profiles and for `force_fp16`.

        By default, a new call gets the debug handles of all the calls that the change removes.
        """
        self.debug_handles = merged_debug_handles(calls)

    def absorb_write(self, call: Call) -> None:
        """Declares that a new call does this call's write to state, so that this call is to be removed."""
        self.absorbed_writes.append(call)

    def call(self, name: str, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Calls a kernel. An in-place rule reuses an equal call that an earlier match has added."""
        earlier = self._equal_added_call(name, [*args]) if self._is_in_place else None
        if earlier and dtype in (None, earlier.result.dtype):
            return earlier.result
        return super().call(name, *args, dtype=dtype)

    def producer_args(self, x: Operand, name: str) -> dict[str, Any] | None:
        """Lets a new view or permute merge with one of the graph, unless the rule works in place."""
        producer = None if self._is_in_place else self._matcher.producer(x, name)
        return producer.args if producer else super().producer_args(x, name)

    def calls_needed_for(self, values: Iterable[Operand]) -> list[Call]:
        """Returns the new calls that write to state or that the values depend on, in order."""
        needed: set[Value] = set(values)
        calls = []
        for call in reversed(self.graph.calls):
            if not needed.isdisjoint(call.results) or call.written_state():
                calls.append(call)
                needed.update(call.reads())
        return calls[::-1]

    def attribute_the_rest_to(self, removed: Iterable[Call]) -> None:
        """Gives the removed calls' debug handles to the new calls that the rule has not attributed."""
        debug_handles = merged_debug_handles(removed)
        for call in self.graph.calls:
            if call.debug_handles == _NO_HANDLES_YET:
                call.debug_handles = debug_handles

    def _learn_sizes_of_inputs(self) -> None:
        """Makes the dynamic sizes of the values that enter the match available to the new calls."""
        seen = self._matcher.seen
        for call in seen:
            for value in call.reads():
                if not isinstance(value, Weight) and self._matcher.editor.producer(value) not in seen:
                    self.learn_sizes(value)

    def _equal_added_call(self, name: str, args: list[Any]) -> Call | None:
        """Returns an added call with these arguments that is no part of the current match."""
        editor = self._matcher.editor
        operand = next((arg for arg in args if isinstance(arg, Tensor)), None)
        for call in editor.users(operand) if operand else ():
            if call in self._matcher.seen:
                continue
            is_candidate = editor.is_added(call) and call.name == name and len(call.writes()) == 1
            if (
                is_candidate
                and argument_key([*call.args.values()]) == argument_key(args)
                and not self._is_stale(call)
            ):
                return call
        return None

    def _is_stale(self, call: Call) -> bool:
        """Says whether a call reads state that may have changed by the time of the root."""
        editor = self._matcher.editor
        if not any(isinstance(value, State) for value in call.reads()):
            return False
        return editor.is_state_written_between(*sorted(map(editor.position, (call, self._root))))


def _keeps_input_shapes(call: Call, changes: dict[str, Any]) -> bool:
    """Says whether the changes only replace weights, or tensors by others of the same shape."""
    for name, new in changes.items():
        old = call.args[name]
        is_same_shape = isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
        if not (is_same_shape or isinstance(new, Weight | None)):
            return False
    return True
