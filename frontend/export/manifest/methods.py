"""Describes a method's inputs, outputs and memory for a manifest."""

from collections.abc import Iterator, Sequence

from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.manifest.layout import AxisRange, Input, MethodEntry, MethodMemory, Output
from ptekit.frontend.records.signature import NO_SYMBOL, DynamicAxis, Signature
from ptekit.frontend.records.structure import Structure


def method_entry(method: Method, signature: Signature, given_names: Sequence[str]) -> MethodEntry:
    """Describes a method, whose first results have the `given_names`."""
    result_names = [*given_names, *list(_leaf_names(signature.result))[len(given_names) :]]
    # A program returns the inputs that it mutates, ahead of its results.
    names = [*(signature.input_names[position] for position in signature.mutated), *result_names]
    return MethodEntry(
        inputs=[_input(method, signature, position) for position in range(len(method.inputs))],
        outputs=[
            Output(name, value.type, value.shape, value.is_dynamic, value.device)
            for name, value in zip(names, method.outputs, strict=False)
        ],
        checks=[check.requirement for check in method.checks],
        backends=sorted({delegate.id for delegate in method.delegates}),
        memory=MethodMemory(method.planned_bytes, _delegate_bytes(method)),
    )


def _input(method: Method, signature: Signature, position: int) -> Input:
    value = method.inputs[position]
    axes = [
        _axis_range(axis, signature, value.shape or [])
        for axis in signature.dynamic_axes
        if axis.input == position
    ]
    return Input(signature.input_names[position], value.type, value.shape, axes, value.device)


def _axis_range(axis: DynamicAxis, signature: Signature, shape: Sequence[int]) -> AxisRange:
    if axis.symbol == NO_SYMBOL or not signature.ranges:
        return AxisRange(axis.axis, min=None, max=shape[axis.axis], step=1, symbol=None)
    least, most = (axis.scale * end + axis.offset for end in signature.ranges[axis.symbol])
    return AxisRange(axis.axis, min=least, max=most, step=axis.scale, symbol=axis.symbol)


def _leaf_names(result: Structure, path: Sequence[str | int] = ()) -> Iterator[str]:
    """Yields a name for each tensor of a result, such as `output`, `output.0` or `hidden_states.2`."""
    if not result.kind:
        is_named = path and isinstance(path[0], str)
        yield ".".join(map(str, path if is_named else ["output", *path]))
    for key, child in zip(result.keys, result.children, strict=True):
        yield from _leaf_names(child, [*path, key])


def _delegate_bytes(method: Method) -> int | None:
    # A backend that lists no calls does not know what they allocate.
    reported = [each.facts for each in method.delegates if each.facts and each.facts.calls]
    if len(reported) < len(method.delegates):
        return None
    return sum(facts.working_bytes + facts.state_bytes for facts in reported)
