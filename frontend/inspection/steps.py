"""A method as a list of steps, with delegates opened up, and the memory that is alive at each."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ptekit.exir_ext.payload_facts import Load, PayloadCall
from ptekit.exir_ext.pte.checks import PlacedCheck, check_at
from ptekit.exir_ext.pte.files import external_key, steps
from ptekit.exir_ext.pte.flatbuffer import MOST_ITEMS, Damaged
from ptekit.frontend.records.contents import Delegate, Step, Value


def describe_value(value: Any) -> Value:
    if not isinstance(value, schema.Tensor):
        return Value(type(value).__name__.lower())
    is_dynamic = value.shape_dynamism != schema.TensorShapeDynamism.STATIC
    return Value(_dtype(value)[0], list(value.sizes), is_dynamic, device_name(value.extra_tensor_info))


def device_name(info: Any) -> str:
    return f"{info.device_type.name.lower()}:{info.device_index}" if info and info.device_type else "cpu"


def list_steps(
    plan: schema.ExecutionPlan, delegates: list[Delegate], checks: Sequence[PlacedCheck]
) -> list[Step]:
    numbered = {
        at: step
        for at, step in enumerate(steps(plan))
        if isinstance(step, schema.KernelCall | schema.DelegateCall) and not check_at(checks, at)
    }
    calls = list(numbered.values())
    tensors = [_tensors(plan, call.args) for call in calls]
    # The step that made each value. A call's results are its arguments that have not been seen yet.
    makers: dict[int, int | None] = dict.fromkeys(plan.inputs)
    found: list[Step] = []
    for (instruction, call), used, live in zip(
        numbered.items(), tensors, _live_bytes(plan, tensors), strict=True
    ):
        reads = sorted({maker for index in used if (maker := makers.get(index)) is not None})
        made = [index for index in used if index not in makers and not plan.values[index].val.data_buffer_idx]
        result = ", ".join(str(describe_value(plan.values[index].val)) for index in made[:4])
        if isinstance(call, schema.KernelCall):
            operator = plan.operators[call.op_index]
            place, name = (
                "copy" if operator.name.startswith("et_copy::") else "CPU",
                f"{operator.name}.{operator.overload}",
            )
            load = _load(plan, used, is_copy=place == "copy" or operator.name.endswith("_copy"))
            inner = [
                PayloadCall(
                    name.removesuffix("."), result, load=None if name.startswith("executorch_prim") else load
                )
            ]
        else:
            delegate = delegates[call.delegate_index]
            place, inner = (
                delegate.id,
                list(delegate.facts.calls if delegate.facts else ()) or [PayloadCall(delegate.id, result)],
            )
        first = len(found)
        found += [
            Step(
                each.name,
                place,
                each.result,
                [first + read for read in each.reads] or reads[:16],
                live + each.live_bytes,
                load=each.load,
                instruction=instruction,
                identifier=each.identifier,
            )
            for each in inner
        ]
        if len(found) > MOST_ITEMS // 16:
            raise Damaged("it has more calls than ptekit reads")
        makers |= dict.fromkeys(made, len(found) - 1)
    return found


def _load(plan: schema.ExecutionPlan, used: list[int], *, is_copy: bool) -> Load:
    """The arithmetic of a CPU kernel is not known."""
    sizes = [0, 0]
    for tensor in (plan.values[index].val for index in used):
        is_weight = bool(tensor.data_buffer_idx or external_key(tensor)) and not tensor.allocation_info
        sizes[is_weight] += math.prod(tensor.sizes) * _dtype(tensor)[1]
    return Load(sizes[0], weight_bytes=sizes[1], is_copy=is_copy)


def _tensors(plan: schema.ExecutionPlan, indices: list[int]) -> list[int]:
    found: dict[int, None] = {}
    for index in dict.fromkeys(indices):
        value = plan.values[index].val
        is_list = isinstance(value, schema.TensorList | schema.OptionalTensorList)
        found |= dict.fromkeys(value.items[:1024] if is_list else [index])
    return [index for index in found if index >= 0 and isinstance(plan.values[index].val, schema.Tensor)]


def _live_bytes(plan: schema.ExecutionPlan, tensors: list[list[int]]) -> list[int]:
    """Of the planned tensors, at each call."""
    first, outputs = dict.fromkeys(plan.inputs, 0), set(plan.outputs)
    last = {}
    for time, used in enumerate(tensors):
        for index in used:
            first.setdefault(index, time)
            last[index] = len(tensors) - 1 if index in outputs else time
    changes = [0] * (len(tensors) + 1)
    for index, end in last.items():
        tensor = plan.values[index].val
        size = math.prod(tensor.sizes) * _dtype(tensor)[1] if tensor.allocation_info else 0
        changes[first[index]] += size
        changes[end + 1] -= size
    return list(accumulate(changes))[:-1]


def _dtype(tensor: schema.Tensor) -> tuple[str, int]:
    """Its name, and its size."""
    try:
        dtype = get_scalar_type(tensor.scalar_type)
    except (KeyError, RuntimeError):
        return tensor.scalar_type.name.lower(), 1
    return str(dtype).removeprefix("torch."), dtype.itemsize
