"""Lists a method's calls as steps, including those inside delegates, with the live memory at each."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ptekit.exir_ext.payload_facts import Load, PayloadCall
from ptekit.exir_ext.pte.checks import PlacedCheck, check_at
from ptekit.exir_ext.pte.files import has_stored_value, steps
from ptekit.exir_ext.pte.flatbuffer import MAX_ITEMS, Damaged
from ptekit.frontend.records.contents import Delegate, Step, Value

# These limits keep a damaged file from taking much time or memory.
_MAX_STEPS = MAX_ITEMS // 16
_MAX_PRODUCERS = 16
_MAX_LIST_ITEMS = 1024
# A step's description has the types of at most this many results.
_RESULTS_SHOWN = 4


def describe_value(value: Any) -> Value:
    if not isinstance(value, schema.Tensor):
        return Value(type(value).__name__.lower())
    is_dynamic = value.shape_dynamism != schema.TensorShapeDynamism.STATIC
    dtype, _ = _dtype_name_and_size(value)
    return Value(dtype, list(value.sizes), is_dynamic, device_name(value.extra_tensor_info))


def device_name(info: Any) -> str:
    """Returns a name such as `cuda:0`, for any table of the schema that has a device's type and index."""
    return f"{info.device_type.name.lower()}:{info.device_index}" if info and info.device_type else "cpu"


def list_steps(
    plan: schema.ExecutionPlan, delegates: list[Delegate], checks: Sequence[PlacedCheck]
) -> list[Step]:
    """Returns a step for each kernel call and each call inside a delegate, leaving out the input checks."""
    calls = {
        instruction: call
        for instruction, call in enumerate(steps(plan))
        if isinstance(call, schema.KernelCall | schema.DelegateCall) and not check_at(checks, instruction)
    }
    tensors_by_call = [_tensor_indices(plan, call.args) for call in calls.values()]
    live_by_call = _live_bytes(plan, tensors_by_call)
    # The position of the step that produced each value. It is None for the method's inputs.
    producers: dict[int, int | None] = dict.fromkeys(plan.inputs)
    # Each of the two branches of a `cond` moves a value of its own into the same result.
    moved: dict[int, list[int]] = {}
    for move in steps(plan):
        if isinstance(move, schema.MoveCall):
            moved[move.move_to] = [*moved.get(move.move_to, ())[-1:], move.move_from]
    listed: list[Step] = []
    for (instruction, call), tensors, live_bytes in zip(
        calls.items(), tensors_by_call, live_by_call, strict=True
    ):
        sources = (source for index in tensors for source in moved.get(index, [index]))
        reads = sorted({producer for index in sources if (producer := producers.get(index)) is not None})
        # A call's results are those of its arguments that are not constants and have no producer yet.
        results = [
            index
            for index in tensors
            if index not in producers and index not in moved and not has_stored_value(plan.values[index].val)
        ]
        result_text = ", ".join(
            str(describe_value(plan.values[index].val)) for index in results[:_RESULTS_SHOWN]
        )
        if isinstance(call, schema.KernelCall):
            operator = plan.operators[call.op_index]
            place = "copy" if operator.name.startswith("et_copy::") else "CPU"
            name = f"{operator.name}.{operator.overload}".removesuffix(".")
            load = None
            if not name.startswith("executorch_prim"):
                load = _kernel_load(plan, tensors, is_copy=place == "copy" or operator.name.endswith("_copy"))
            inner_calls = [PayloadCall(name, result_text, load=load)]
        else:
            delegate = delegates[call.delegate_index]
            place = delegate.id
            if delegate.facts and delegate.facts.calls:
                inner_calls = list(delegate.facts.calls)
            else:
                inner_calls = [PayloadCall(delegate.id, result_text)]

        first = len(listed)
        for inner in inner_calls:
            inner_reads = [first + read for read in inner.reads]
            step = Step(
                name=inner.name,
                place=place,
                result=inner.result,
                reads=inner_reads or reads[:_MAX_PRODUCERS],
                live_bytes=live_bytes + inner.live_bytes,
                load=inner.load,
                instruction=instruction,
                identifier=inner.identifier,
            )
            listed.append(step)
        if len(listed) > _MAX_STEPS:
            raise Damaged("it has more calls than ptekit reads")
        producers |= dict.fromkeys(results, len(listed) - 1)
    return listed


def _kernel_load(plan: schema.ExecutionPlan, tensors: list[int], *, is_copy: bool) -> Load:
    """Counts the bytes that a CPU kernel moves. Its arithmetic is not known."""
    moved_bytes = 0
    weight_bytes = 0
    for index in tensors:
        tensor = plan.values[index].val
        if has_stored_value(tensor) and not tensor.allocation_info:
            weight_bytes += _size_in_bytes(tensor)
        else:
            moved_bytes += _size_in_bytes(tensor)
    return Load(moved_bytes, weight_bytes=weight_bytes, is_copy=is_copy)


def _tensor_indices(plan: schema.ExecutionPlan, arguments: list[int]) -> list[int]:
    """Returns the index of each distinct tensor among a call's arguments, including those in lists."""
    indices: dict[int, None] = {}
    for index in dict.fromkeys(arguments):
        value = plan.values[index].val
        is_list = isinstance(value, schema.TensorList | schema.OptionalTensorList)
        indices |= dict.fromkeys(value.items[:_MAX_LIST_ITEMS] if is_list else [index])
    return [index for index in indices if index >= 0 and isinstance(plan.values[index].val, schema.Tensor)]


def _live_bytes(plan: schema.ExecutionPlan, tensors_by_call: list[list[int]]) -> list[int]:
    """Returns the total size of the memory-planned tensors that are live at each call."""
    call_count = len(tensors_by_call)
    outputs = set(plan.outputs)
    first_use = dict.fromkeys(plan.inputs, 0)
    last_use = {}
    for position, tensors in enumerate(tensors_by_call):
        for index in tensors:
            first_use.setdefault(index, position)
            last_use[index] = call_count - 1 if index in outputs else position
    changes = [0] * (call_count + 1)
    for index, last in last_use.items():
        tensor = plan.values[index].val
        size = _size_in_bytes(tensor) if tensor.allocation_info else 0
        changes[first_use[index]] += size
        changes[last + 1] -= size
    return list(accumulate(changes))[:-1]


def _size_in_bytes(tensor: schema.Tensor) -> int:
    _, element_size = _dtype_name_and_size(tensor)
    return math.prod(tensor.sizes) * element_size


def _dtype_name_and_size(tensor: schema.Tensor) -> tuple[str, int]:
    """Returns the name and the size in bytes of a tensor's dtype. One that PyTorch lacks counts as a byte."""
    try:
        dtype = get_scalar_type(tensor.scalar_type)
    except (KeyError, RuntimeError):
        return tensor.scalar_type.name.lower(), 1
    return str(dtype).removeprefix("torch."), dtype.itemsize
