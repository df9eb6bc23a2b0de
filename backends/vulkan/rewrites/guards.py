"""The conditions that every change must meet, whatever its rule has checked. Each guard raises a Refusal."""

from collections.abc import Callable, Iterable

from ptekit.backends.vulkan.ir import Call, State, Tensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.rewrites.editor import Change
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support, main_weight, required_support
from ptekit.backends.vulkan.splitting.limits import fits
from ptekit.backends.vulkan.target import Quirk, Target
from ptekit.backends.vulkan.traffic import call_cost
from ptekit.exir_ext.graph.sizes import Shape
from ptekit.exir_ext.verdict import require


def _replacements_match(change: Change, rule: Rule) -> None:
    """Requires that computed tensors replace computed tensors of the same shape and dtype."""
    for old, new in change.replacements.items():
        require(type(new) is Tensor, "a weight or state would replace a tensor")
        require((new.bounds, new.dtype) == (old.bounds, old.dtype), "a replacement has another type")
        producer = rule.graph.editor.producer(old)
        require(producer and rule.graph.can_rewrite(producer), "the rule cannot rewrite the old producer")


def _cost_falls(change: Change, rule: Rule) -> None:
    def total_cost(calls: list[Call]) -> int:
        return sum(call_cost(call, rule.target) for call in calls if call.tensor_results)

    if rule.is_cost_guided:
        require(total_cost(change.added) < total_cost(change.removed), "the change saves nothing")


def _new_calls_are_supported(change: Change, rule: Rule) -> None:
    for call in change.added:
        require(required_support(call) in rule.supports, "a new call needs support that the rule lacks")


def _tied_weights_are_unchanged(change: Change, rule: Rule) -> None:
    """Requires that a layer's replacement reads a tied weight as it is, so that the file holds one copy."""
    if Support.TIED_WEIGHTS in rule.supports:
        return
    new_reads = {value for call in change.added for value in call.reads()}
    for call in change.removed:
        # A removed call that the rule has never seen is dead code, and its weight has not been copied.
        if call in rule.graph.seen and main_weight(call) not in new_reads:
            require(not rule.graph.has_tied_weight(call), "a tied weight would be stored twice")


def _layer_shapes_are_unchanged(change: Change, rule: Rule) -> None:
    """Keeps the shapes that lowering chose in order to avoid a target's faults in matmuls."""

    def layer_shapes(calls: list[Call]) -> set[Shape]:
        return {call.result.shape for call in calls if KERNELS[call.name].is_compute_bound}

    if Quirk.UNSTEADY_PRODUCTS in rule.target.quirks and Support.NEW_LAYER_SHAPES not in rule.supports:
        require(layer_shapes(change.added) <= layer_shapes(change.removed), "a layer would get a new shape")


def _new_calls_fit(change: Change, rule: Rule) -> None:
    """Allows a call that exceeds the target's limits only in place of a similar one that exceeds them too."""
    if Support.OVERSIZED_CALLS in rule.supports:
        return
    oversized = _oversized(change.added, rule.target)
    were_oversized = _oversized(change.removed, rule.target) if oversized else []
    for call in oversized:
        require(any(_is_as_splittable(call, old) for old in were_oversized), "a new call is too large")


def _state_accesses_cross_no_write(change: Change, rule: Rule) -> None:
    """Requires that the new calls see the same contents of state, and leave the same, as the old calls."""
    written = _written_state(change.added)
    require(written == _written_state(change.removed), "a write to state would be added or lost")
    editor = rule.graph.editor
    read = {value for call in change.added for value in call.reads() if isinstance(value, State)}
    for state in read | written:
        accesses = editor.users(state)
        matched = [change.root, *change.removed, *(call for call in accesses if call in rule.graph.seen)]
        positions = [editor.position(call) for call in matched]
        for call in accesses:
            if call not in change.removed and min(positions) <= editor.position(call) <= max(positions):
                require(state not in call.written_state(), "an access to state would cross a write")
                require(state not in written, "a write to state would cross a read")


def _operands_cross_no_write(change: Change, rule: Rule) -> None:
    """Requires that no operand of the new calls has to be computed earlier, ahead of a write to state."""
    editor = rule.graph.editor
    earliest = editor.earliest_positions(change.added)
    for old, new in change.replacements.items():
        old_producer = editor.producer(old)
        new_producer = editor.producer(new)
        assert old_producer is not None
        needed_at = editor.position(old_producer)
        if change.is_in_place:
            needed_at = min(needed_at, editor.position(change.root))
        available_at = editor.position(new_producer) if new_producer else earliest.get(new, 0)
        if available_at > needed_at:
            require(
                not editor.is_state_written_between(needed_at, available_at), "a call would cross a write"
            )


# The guards that refuse most often come first, to save time.
GUARDS: tuple[Callable[[Change, Rule], None], ...] = (
    _replacements_match,
    _cost_falls,
    _new_calls_are_supported,
    _tied_weights_are_unchanged,
    _layer_shapes_are_unchanged,
    _new_calls_fit,
    _state_accesses_cross_no_write,
    _operands_cross_no_write,
)


def _oversized(calls: list[Call], target: Target) -> list[Call]:
    return [call for call in calls if not fits(call, target)]


def _is_as_splittable(call: Call, other: Call) -> bool:
    """Says whether the split pass is sure to be able to cut `call`, given that it can cut `other`."""
    if call.name != other.name:
        return False
    if KERNELS[call.name].is_pointwise:
        return True
    sizes = call.result.bounds
    limits = other.result.bounds
    return len(sizes) == len(limits) and all(size <= limit for size, limit in zip(sizes, limits, strict=True))


def _written_state(calls: Iterable[Call]) -> set[State]:
    return {state for call in calls for state in call.written_state()}
