"""Every use of a private ExecuTorch name, so that a new release needs checking in one place.

Each name is imported inside its function, so that `patches/lazy_imports.py` can defer those imports.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig

# This key in a placeholder's meta makes the emitter store a mutated buffer's initial value.
KEEP_INITIAL_VALUE = "et_init_buffer"
# This key in a placeholder's meta has a constant loaded into planned device memory.
DEVICE_RESIDENT = "device_resident_constant"
# ExecuTorch tells data files apart by name. This one is saved under the program's name.
_WEIGHTS_FILE = "weights"


def unwrap_edge_operator(target: Any) -> Any:
    """Returns the ATen operator behind an edge operator, and any other target as it is."""
    from executorch.exir.dialects.edge._ops import EdgeOpOverload

    return target._op if isinstance(target, EdgeOpOverload) else target


def edge_operator(op: OpOverload) -> Any:
    from executorch.exir.dialects._ops import ops as dialect_ops

    name, overload = op.__name__.split(".")
    return getattr(getattr(getattr(dialect_ops.edge, op.namespace), name), overload)


@cache
def core_decompositions() -> Mapping[OpOverload, Callable[..., Any]]:
    """Returns the decompositions by which ExecuTorch reduces ATen to what its CPU kernels cover."""
    from executorch.exir.tracer import _default_decomposition_table

    return dict(_default_decomposition_table().items())


def convert_to_edge(program: ExportedProgram) -> ExportedProgram:
    """Runs the part of `to_edge` that follows decomposition. It modifies `program`."""
    from executorch.exir.program._program import _generate_edge_program

    return _generate_edge_program(unchecked_edge_config(), program)


def unchecked_edge_config() -> EdgeCompileConfig:
    """Returns a config that admits operators outside core ATen, for which the runtime may have kernels."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False)


def copy_operator(*, to_host: bool) -> OpOverload:
    """Returns the operator that copies a tensor from a device to the host, or the other way."""
    return (torch.ops.et_copy._d2h_copy if to_host else torch.ops.et_copy._h2d_copy).default


def quantized_operators() -> Any:
    """Registers the operators of ExecuTorch's quantized kernels, and returns their namespace."""
    import_module("executorch.exir.passes._quant_patterns_and_replacements")
    # This adds the out variants, without which a program that calls them cannot be emitted.
    import_module("executorch.kernels.quantized")
    return torch.ops.quantized_decomposed


def view_spec(base: Any, shape: Sequence[Any]) -> Any:
    """Returns the TensorSpec of a tensor that shares the memory of `base`."""
    from executorch.exir.passes.replace_view_copy_with_view_pass import _ViewSpec

    return _ViewSpec(base, shape)


def tensor_file(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Returns the contents of a `.ptd` that holds these tensors by name."""
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir._serialize.data_serializer import DataPayload
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    store = NamedDataStore()
    for key, tensor in tensors.items():
        # `contiguous` would keep a stride of 0 on an axis of size 1.
        store.add_named_data(key, tensor.detach().clone(memory_format=torch.contiguous_format), alignment=16)
    stored = store.get_named_data_store_output()
    return bytes(FlatTensorSerializer().serialize(DataPayload(stored.buffers, stored.pte_data)))


def tensors_in(contents: bytes) -> dict[str, torch.Tensor]:
    """Returns the tensors in a `.ptd` by name. It is the inverse of `tensor_file`."""
    from executorch.exir._serialize._cord import Cord
    from executorch.exir.tensor import get_scalar_type
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    payload = FlatTensorSerializer().deserialize(Cord(contents))
    tensors = {}
    for key, entry in payload.named_data.items():
        if layout := entry.tensor_layout:
            dtype = get_scalar_type(layout.scalar_type)
            data = bytearray(payload.buffers[entry.buffer_index])
            # PyTorch takes no empty buffer.
            elements = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            tensors[key] = elements.view(layout.sizes)
    return tensors


def deferred_data(read: Callable[[int], Iterator[bytes]], size: int, sha256: bytes) -> Any:
    """Returns named data that is read lazily. `read(count)` yields its first `count` bytes, in chunks."""
    return _deferred_data_class()(read, size, sha256)


@cache
def _deferred_data_class() -> type:
    from executorch.exir._serialize._cord import FileBackedData

    class DeferredData(FileBackedData):
        """A lazy blob. The serializer takes only bytes and FileBackedData, which needs a named file."""

        def __init__(self, read: Callable[[int], Iterator[bytes]], size: int, sha256: bytes) -> None:
            self._read = read
            self._size = size
            self._sha256 = sha256
            self._finalizer = None

        def prefix(self, size: int) -> bytes:
            return b"".join(self._read(min(size, self._size)))

        def to_bytes(self) -> bytes:
            return self.prefix(self._size)

        def write_to_file(self, outfile: BinaryIO) -> None:
            for chunk in self._read(self._size):
                outfile.write(chunk)

        def __deepcopy__(self, _: object) -> DeferredData:
            return self

        def __reduce__(self) -> tuple[type, tuple[bytes]]:
            """Pickles the bytes, since another process cannot read from this one's file descriptor."""
            return bytes, (self.to_bytes(),)

    return DeferredData


def named_data_store(
    blobs: Mapping[str, Any], alignment: int, external: Mapping[str, Mapping[str, Any]] | None = None
) -> Any:
    """Returns the `data_store_output` of a PreprocessResult. `external` has the blobs of each `.ptd`."""
    from executorch.exir._serialize._named_data_store import NamedDataStore

    store = NamedDataStore()
    for key, blob in blobs.items():
        store.add_named_data(key, blob, alignment)
    for file, contents in (external or {}).items():
        for key, blob in contents.items():
            store.add_named_data(key, blob, alignment, file)
    return store.get_named_data_store_output()


def add_named_data(manager: Any, blobs: Mapping[str, bytes]) -> None:
    """Adds named data to the program that an EdgeProgramManager will emit."""
    for key, blob in blobs.items():
        manager._named_data_store.add_named_data(key, blob)


def renumber_instructions(program: Any, method: str, numbers: Mapping[int, int]) -> None:
    """Updates a method's maps that are keyed by instruction. `numbers` maps old indices to new ones."""
    output = program._emitter_output
    maps = (
        output.debug_handle_map,
        output.method_to_delegate_debug_id_map,
        output.instruction_id_to_num_outs_map,
    )
    for by_method in maps:
        if method in by_method:
            by_method[method] = {numbers[old]: entry for old, entry in by_method[method].items()}


def serialize_again(program: Any, config: Any, blobs: Mapping[str, bytes]) -> None:
    """Brings the bytes of an ExecutorchProgramManager up to date with its plans, and adds named data."""
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir._serialize._serialize import serialize_for_executorch

    store = NamedDataStore()
    store.merge_named_data_store(program._named_data)
    for key, blob in blobs.items():
        store.add_named_data(key, blob)
    program._named_data = store.get_named_data_store_output()
    program._pte_data, program._tensor_data = serialize_for_executorch(
        program._emitter_output, config, program._data_serializer, program._named_data
    )


def serialize_outline(program: Any, left_out: Container[str]) -> bytes:
    """Serializes a program without its tensors' stored values, and without the named data in `left_out`."""
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    stored = program._named_data
    kept = {key: entry for key, entry in stored.pte_data.items() if key not in left_out}
    outline = PTEFile(
        replace(program.executorch_program, constant_buffer=[]),
        named_data=replace(stored, pte_data=kept, external_data={}),
    )
    return bytes(serialize_pte_binary(outline, extract_delegate_segments=True))


def named_data_digests(program: Any, keys: Iterable[str]) -> dict[str, str]:
    """Returns the SHA-256 of an ExecutorchProgramManager's named data under each key."""
    from executorch.exir._serialize._named_data_store import NamedDataStore

    stored = program._named_data
    entries = ChainMap(stored.pte_data, *stored.external_data.values())
    blobs = {key: stored.buffers[entries[key].buffer_index] for key in keys}
    return {key: NamedDataStore._sha256(blob).hex() for key, blob in blobs.items()}


def take_initial_values(program: Any) -> list[Any]:
    """Removes the buffers with the initial values of a program's planned tensors, and returns them."""
    buffers = program._emitter_output.mutable_data
    program._emitter_output.mutable_data = None
    return buffers or []


def store_in_data_file(program: Any, keys: Container[str], tensors: Mapping[str, tuple[bytes, Any]]) -> None:
    """Assigns the named data under `keys`, and these tensors, to one `.ptd`. `serialize_again` must follow.

    A tensor is given as its bytes, and a tensor of the program's schema that has its layout.
    """
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir.tensor_layout import TensorLayout

    stored = program._named_data
    store = NamedDataStore()
    for file, entries in ((None, stored.pte_data), *stored.external_data.items()):
        for key, entry in entries.items():
            blob = stored.buffers[entry.buffer_index]
            destination = _WEIGHTS_FILE if file or key in keys else None
            store.add_named_data(key, blob, entry.alignment, destination, entry.tensor_layout)
    for key, (blob, tensor) in tensors.items():
        layout = TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order)
        store.add_named_data(key, blob, external_tag=_WEIGHTS_FILE, tensor_layout=layout)
    program._named_data = store.get_named_data_store_output()


def data_file_keys(program: Any, name: str) -> list[str]:
    """Returns the keys of the named data in one of `data_files`."""
    return list(program._named_data.external_data.get(name, ()))


def program_size(program: Any) -> int:
    """Returns the length of `program.buffer`, without joining its parts in memory."""
    return len(program._pte_data)


def data_files(program: Any) -> dict[str, Any]:
    """Returns each `.ptd` that a program needs, by name, as an object with a length and `write_to_file`."""
    return dict(program._tensor_data or {})
