"""Moves the weights of an emitted program into one `.ptd` file, and ties the program to that file.

The tie is a seal: a small tensor in the file, whose key has the digest of everything else there. Each method
lists the seal among its values, which the runtime resolves before it loads any delegate. So a missing or
mismatched file is an error when the method loads, whatever a delegate calls its weights and however it would
deal with the lack of one.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from executorch.exir import ExecutorchProgramManager, schema
from executorch.exir.lowered_backend_module import LoweredBackendModule

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.device import executorch_config
from ptekit.exir_ext.executorch_internals import (
    named_data_digests,
    serialize_again,
    serialize_outline,
    store_in_data_file,
    take_initial_values,
)
from ptekit.exir_ext.formatting import readable_size
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.weights import SEAL_PREFIX, weights_record

# The elements of tensors, each with a tensor of the program that has their dtype and layout, by key.
_Tensors = dict[str, tuple[bytes, schema.Tensor]]


def move_weights_out(program: ExecutorchProgramManager, backends: Sequence[Backend]) -> list[str]:
    """Moves the delegates' named data and the tensors' stored values. Returns warnings about what stays."""
    by_id = {backend.delegate_id: backend for backend in backends}
    delegates = list(_delegates(program))
    digests = named_data_digests(program, _all_weight_keys(program, backends))
    # A method that returns a constant is left as it is, so that an app can read it without the weights.
    plans = [plan for plan in program.executorch_program.execution_plan if plan.name in program.methods]
    tensors = _take_stored_values(program, plans)
    _drop_unused_constants(program.executorch_program)

    seal = hashlib.sha256(json.dumps([sorted(digests.items()), sorted(tensors)]).encode()).digest()
    seal_key = SEAL_PREFIX + seal.hex()
    for plan in plans:
        plan.values.append(schema.EValue(_seal_tensor(seal_key, len(seal))))
    tensors[seal_key] = seal, _seal_tensor(seal_key, len(seal))

    store_in_data_file(program, digests, tensors)
    serialize_again(program, executorch_config(), weights_record([*digests, *tensors]))
    return _left_in_payloads(delegates, by_id)


def without_weights(program: ExecutorchProgramManager, backends: Sequence[Backend]) -> PteFile:
    """Returns a copy of the program that can be inspected but not run, and that is small for any model."""
    return PteFile(serialize_outline(program, left_out=set(_all_weight_keys(program, backends))))


def _all_weight_keys(program: ExecutorchProgramManager, backends: Sequence[Backend]) -> Iterator[str]:
    by_id = {backend.delegate_id: backend for backend in backends}
    for delegate in _delegates(program):
        yield from _weight_keys(delegate, by_id.get(delegate.backend_id))


def _delegates(program: ExecutorchProgramManager) -> Iterator[LoweredBackendModule]:
    for method in sorted(program.methods):
        for module in program.exported_program(method).graph_module.modules():
            if isinstance(module, LoweredBackendModule):
                yield module


def _weight_keys(delegate: LoweredBackendModule, backend: Backend | None) -> list[str]:
    """Returns the keys of a delegate's named data, wherever the delegate put it, apart from its code."""
    store = delegate.named_data_store_output
    if store is None:
        return []
    keys = [key for entries in (store.pte_data, *store.external_data.values()) for key in entries]
    return [key for key in keys if not (backend and backend.is_code(key))]


def _take_stored_values(program: ExecutorchProgramManager, plans: Sequence[schema.ExecutionPlan]) -> _Tensors:
    """Makes each tensor that has a stored value refer to the data file, and returns those values."""
    constants = program.executorch_program.constant_buffer
    initial_values = take_initial_values(program)
    tensors: _Tensors = {}
    for tensor in chain.from_iterable(map(_movable_tensors, plans)):
        buffers = initial_values if tensor.allocation_info else constants
        data = buffers[tensor.data_buffer_idx].storage
        key = _key_of(data, tensor)
        tensors.setdefault(key, (data, tensor))
        tensor.data_buffer_idx = 0
        tensor.extra_tensor_info = _external(key, tensor.extra_tensor_info)
    return tensors


def _stored_tensors(plan: schema.ExecutionPlan) -> Iterator[tuple[int, schema.Tensor]]:
    """Yields each tensor whose value the program holds, with its index among the method's values."""
    for index, value in enumerate(plan.values):
        if isinstance(value.val, schema.Tensor) and value.val.data_buffer_idx:
            yield index, value.val


def _movable_tensors(plan: schema.ExecutionPlan) -> Iterator[schema.Tensor]:
    """Leaves out a constant that the method returns.

    The runtime would report it as an output with no memory, and a caller would then replace its elements.
    """
    for index, tensor in _stored_tensors(plan):
        if tensor.allocation_info or index not in plan.outputs:
            yield tensor


def _key_of(data: bytes, tensor: schema.Tensor) -> str:
    """Returns a digest of a tensor's bytes and layout. A key has one layout, which the runtime checks."""
    digest = hashlib.sha256(data)
    layout = [int(tensor.scalar_type), list(tensor.sizes), list(tensor.dim_order)]
    digest.update(json.dumps(layout).encode())
    return digest.hexdigest()


def _external(key: str, info: schema.ExtraTensorInfo | None = None) -> schema.ExtraTensorInfo:
    info = info or schema.ExtraTensorInfo()
    return replace(info, fully_qualified_name=key, location=schema.TensorDataLocation.EXTERNAL)


def _drop_unused_constants(program: schema.Program) -> None:
    # Index 0 stands for no stored value, and has a placeholder.
    new_indices = {0: 0}
    for plan in program.execution_plan:
        for _, tensor in _stored_tensors(plan):
            tensor.data_buffer_idx = new_indices.setdefault(tensor.data_buffer_idx, len(new_indices))
    program.constant_buffer = [program.constant_buffer[index] for index in new_indices]


def _seal_tensor(key: str, size: int) -> schema.Tensor:
    return schema.Tensor(
        scalar_type=schema.ScalarType.BYTE,
        storage_offset=0,
        sizes=[size],
        dim_order=[0],
        requires_grad=False,
        layout=0,
        data_buffer_idx=0,
        allocation_info=None,
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
        extra_tensor_info=_external(key),
    )


def _left_in_payloads(delegates: Sequence[LoweredBackendModule], backends: dict[str, Backend]) -> list[str]:
    """Returns a warning for each backend that may hold weights, and has no named data to hold them in."""
    warnings = []
    for name in dict.fromkeys(delegate.backend_id for delegate in delegates):
        own = [delegate for delegate in delegates if delegate.backend_id == name]
        holds_constants = name not in backends or backends[name].holds_constants
        if holds_constants and all(delegate.named_data_store_output is None for delegate in own):
            size = readable_size(sum(len(delegate.processed_bytes) for delegate in own))
            warnings.append(
                f"{name} stores no named data, so any weights in its {size} of payloads stay in the program"
            )
    return warnings
