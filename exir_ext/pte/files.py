"""Maps a program or a data file into memory, so that only the parts that are used are read."""

import hashlib
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from executorch.exir import schema

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.decoding import decode
from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer

# After the flatbuffer's own 8 bytes come a magic and the header's length. A program's header then says where
# the flatbuffer ends and where the segments start. Of a data file's, only the latter is read.
_PROGRAM_HEADER = struct.Struct("<8x4s4xQQ")
_DATA_HEADER = struct.Struct("<8x4s4x16xQ")
# The runtime's limit on a tensor's rank.
_MAX_RANK = 16
_SCALAR_FIELDS = {
    schema.Bool: "bool_val",
    schema.Int: "int_val",
    schema.Double: "double_val",
    schema.String: "string_val",
}


class PteFile:
    """A decoded `.pte` file. The constructor checks that every index in `program` is in range."""

    def __init__(self, data: bytes | memoryview) -> None:
        whole = Flatbuffer(data)
        self._data = data
        self.size = len(data)
        magic, end, base = _PROGRAM_HEADER.unpack(whole.bytes(0, _PROGRAM_HEADER.size))
        if magic != b"eh00":
            # A program with nothing in its segments has no extended header.
            end = self.size
            base = 0
        self.structure_size: int = end
        structure = Flatbuffer(whole.bytes(0, self.structure_size))
        self.program: schema.Program = decode(structure.root(), "Program")
        self.segments = [
            whole.bytes(base + segment.offset, segment.size) for segment in self.program.segments
        ]
        self.named_data = {
            entry.key: _item(self.segments, entry.segment_index) for entry in self.program.named_data
        }
        for stored in filter(None, (self.program.constant_segment, *self.program.mutable_data_segments)):
            if stored.offsets:
                _item(self.segments, stored.segment_index)
        for plan in self.program.execution_plan:
            self._check_indices(plan)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "PteFile":
        with _mapped(Path(path), b"ET", "an ExecuTorch program") as data:
            return cls(data)

    def sha256(self) -> str:
        """Returns the digest of the whole file, which means reading all of it."""
        return hashlib.sha256(self._data).hexdigest()

    def payload(self, delegate: schema.BackendDelegate) -> memoryview:
        if delegate.processed is None:
            raise Damaged("a delegate has no payload")
        if delegate.processed.location == schema.DataLocation.SEGMENT:
            return _item(self.segments, delegate.processed.index)
        return _item(self.program.backend_delegate_data, delegate.processed.index).data

    def stored_value(self, tensor: schema.Tensor) -> memoryview:
        """Returns bytes that start with a constant's elements, or with the initial elements of state."""
        index = tensor.data_buffer_idx
        if tensor.allocation_info:
            segments_index = (
                tensor.extra_tensor_info.mutable_data_segments_idx if tensor.extra_tensor_info else 0
            )
            stored = _item(self.program.mutable_data_segments, segments_index)
        else:
            stored = self.program.constant_segment
            if not stored or not stored.offsets:
                return _item(self.program.constant_buffer, index).storage
        return _item(self.segments, stored.segment_index)[_item(stored.offsets, index) :]

    def _check_indices(self, plan: schema.ExecutionPlan) -> None:
        references = [*plan.inputs, *plan.outputs]
        for value in (value.val for value in plan.values):
            if isinstance(value, schema.TensorList | schema.IntList | schema.OptionalTensorList):
                references += [item for item in value.items if item != -1]
            elif isinstance(value, schema.Tensor):
                if len(value.sizes) > _MAX_RANK or min(value.sizes, default=0) < 0:
                    raise Damaged("a tensor's shape is impossible")
                if value.allocation_info:
                    _item(plan.non_const_buffer_sizes, value.allocation_info.memory_id)
        for step in steps(plan):
            if isinstance(step, schema.KernelCall):
                _item(plan.operators, step.op_index)
            elif isinstance(step, schema.DelegateCall):
                _item(plan.delegates, step.delegate_index)
            references += getattr(step, "args", ())
        for index in references:
            _item(plan.values, index)
        for delegate in plan.delegates:
            self.payload(delegate)


def steps(plan: schema.ExecutionPlan) -> list[Any]:
    """Returns a method's instructions, in order."""
    return [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]


def constant_results(file: PteFile) -> dict[str, list[bool | int | float | str]]:
    """Returns the results of each method that only returns numbers or strings, by its name."""
    constants = {}
    for plan in file.program.execution_plan:
        values = [plan.values[index].val for index in plan.outputs]
        if not (plan.inputs or steps(plan)) and all(type(value) in _SCALAR_FIELDS for value in values):
            constants[plan.name] = [getattr(value, _SCALAR_FIELDS[type(value)]) for value in values]
    return constants


def external_key(value: Any) -> str | None:
    """Returns the key of a tensor whose elements are in a data file, and None for any other value."""
    info = getattr(value, "extra_tensor_info", None)
    return info.fully_qualified_name if info and info.location == schema.TensorDataLocation.EXTERNAL else None


def has_stored_value(tensor: schema.Tensor) -> bool:
    """Says whether a tensor is a constant or has an initial value, in the program or in a data file."""
    return bool(tensor.data_buffer_idx or external_key(tensor))


def read_data_file(path: Path) -> dict[str, memoryview]:
    """Returns the blobs of a `.ptd` file, by key."""
    with _mapped(path, b"FT", "an ExecuTorch data file") as data:
        whole = Flatbuffer(data)
        _, base = _DATA_HEADER.unpack(whole.bytes(0, _DATA_HEADER.size))
        root = whole.root()
        # The root's slot 1 lists the segments, each as an offset and a size.
        segments = [whole.bytes(base + part.number(0, "Q"), part.number(1, "Q")) for part in root.tables(1)]
        # Its slot 2 lists the named data, each as a key and the index of a segment.
        return {entry.text(0): _item(segments, entry.number(1, "I")) for entry in root.tables(2)}


@contextmanager
def _mapped(path: Path, identifier: bytes, what: str) -> Iterator[memoryview]:
    """Yields the bytes of a file that has this identifier, and adds the path to any Damaged error."""
    # Opening a pipe would wait for ever.
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise UsageError(f"cannot read {path}: {cause}")
    try:
        with path.open("rb") as file:
            start = file.read(6)
            if start[4:] != identifier:
                raise UsageError(f"{path} is not {what}{'' if start else ': it is empty'}")
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    try:
        yield data
    except Damaged as error:
        raise Damaged(f"{path} is damaged or cut short: {error}") from None


def _item(items: Sequence[Any], index: int) -> Any:
    """Returns `items[index]`, and raises a Damaged error if the index is out of range."""
    if not 0 <= index < len(items):
        raise Damaged(f"it refers to item {index} of {len(items)}")
    return items[index]
