"""The view of the graph that a rule gets."""

from collections.abc import Collection, Iterable

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Value
from ptekit.backends.vulkan.rewrites.editor import Editor, Replacements
from ptekit.backends.vulkan.rewrites.support import Support, main_weight
from ptekit.exir_ext.verdict import Refusal, require


class Matcher:
    """Answers a rule's questions about the graph, and hides the producers that the rule does not support."""

    def __init__(self, editor: Editor, supports: Support) -> None:
        self.editor = editor
        self.supports = supports
        # The calls that the rule has been given during the current match. The guards examine them.
        self.seen: dict[Call, None] = {}

    def can_rewrite(self, call: Call) -> bool:
        """Says whether the rule supports everything that is special about the call."""
        return self.editor.required_support(call) in self.supports

    def calls(self, *kernels: str) -> list[Call]:
        """Returns the calls of these kernels that the rule can rewrite."""
        calls = (call for call in self.editor.calls if call.name in kernels)
        return [call for call in calls if not self.editor.is_removed(call) and self.can_rewrite(call)]

    def has_kernel(self, kernel: str) -> bool:
        """Says whether any call of the graph uses this kernel, even one that the rule cannot rewrite."""
        return any(call.name == kernel and not self.editor.is_removed(call) for call in self.editor.calls)

    def producer(self, value: Value, *kernels: str) -> Call | None:
        """Returns a value's producer, if the rule can rewrite it and it calls one of any given kernels."""
        call = self.editor.producer(value)
        if call is None or (kernels and call.name not in kernels) or not self.can_rewrite(call):
            return None
        self.seen[call] = None
        return call

    def sole_producer(self, value: Value, *kernels: str) -> Call:
        """Returns the producer of a value that has only one user, or else refuses the match."""
        call = self.producer(value, *kernels)
        if call is None:
            raise Refusal("the value has another producer")
        require(self.has_one_user(value), "the value has several users")
        return call

    def users(self, value: Value) -> list[Call]:
        """Returns all the users of a value, including those that the rule cannot rewrite."""
        users = self.editor.users(value)
        self.seen.update(dict.fromkeys(users))
        return users

    def has_one_user(self, value: Value) -> bool:
        """Says whether exactly one call reads a value, and the value is no output of the graph."""
        return len(self.editor.users(value)) == 1 and not self.is_output(value)

    def count_uses(self, value: Value) -> int:
        """Counts each argument and each output of the graph that is this value."""
        reads = [read for user in self.editor.users(value) for read in user.reads()]
        return reads.count(value) + self.editor.graph.outputs.count(value)

    def is_output(self, value: Value) -> bool:
        return value in self.editor.graph.outputs

    def is_added(self, call: Call) -> bool:
        """Says whether a rule of the current stage created the call."""
        return self.editor.is_added(call)

    def has_tied_weight(self, call: Call) -> bool:
        """Says whether another call reads the call's weight too.

        The driver rejects a change to such a weight. A rule only needs to ask if it can work around one.
        """
        weight = main_weight(call)
        return weight is not None and self.editor.is_tied(weight)

    def must_round_like_eager(self, call: Call) -> bool:
        return not self.editor.graph.exact.isdisjoint(call.debug_handles)

    def latest(self, x: Operand, pending: Replacements) -> Operand:
        """Returns what replaces `x`, after the committed changes and then the rule's pending replacements."""
        x = self.editor.latest(x)
        return pending.get(x, x) if isinstance(x, Tensor) else x

    def in_graph_order(self, calls: Iterable[Call]) -> list[Call]:
        return sorted(calls, key=self.editor.position)

    def in_dependency_order(self, calls: Collection[Call]) -> list[Call]:
        """Returns the calls in an order that puts each after those of them whose results it reads."""
        return self.editor.in_dependency_order(calls, among=calls)

    def add_note(self, debug_handles: Iterable[int], text: str) -> None:
        """Adds a note to the export's report, for the operators with these debug handles."""
        self.editor.graph.notes |= dict.fromkeys(debug_handles, text)
