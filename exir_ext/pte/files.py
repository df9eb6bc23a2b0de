"""A program, and its data file, mapped into memory: only the parts that are looked at are read."""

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

# After the flatbuffer's own 8 bytes: a magic and a length, then where the flatbuffer ends and segments start.
_PROGRAM_HEADER = struct.Struct("<8x4s4xQQ")
_DATA_HEADER = struct.Struct("<8x4s4x16xQ")
# The runtime's limit.
_LARGEST_RANK = 16


class PteFile:
    """Once this is made, every index in `program` is in range."""

    def __init__(self, data: bytes | memoryview) -> None:
        whole = Flatbuffer(data)
        self._data = data
        self.size = len(data)
        magic, end, base = _PROGRAM_HEADER.unpack(whole.bytes(0, _PROGRAM_HEADER.size))
        # A program with nothing in its segments has no such header.
        end, base = (end, base) if magic == b"eh00" else (self.size, 0)
        self.structure_size: int = end
        self.program: schema.Program = decode(
            Flatbuffer(whole.bytes(0, self.structure_size)).root(), "Program"
        )
        self.segments = [
            whole.bytes(base + segment.offset, segment.size) for segment in self.program.segments
        ]
        self.named_data = {
            each.key: _item(self.segments, each.segment_index) for each in self.program.named_data
        }
        for stored in filter(None, (self.program.constant_segment, *self.program.mutable_data_segments)):
            if stored.offsets:
                _item(self.segments, stored.segment_index)
        for plan in self.program.execution_plan:
            self._check(plan)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "PteFile":
        with _mapped(Path(path), b"ET", "an ExecuTorch program") as data:
            return cls(data)

    def sha256(self) -> str:
        """Of the whole file, which it reads."""
        return hashlib.sha256(self._data).hexdigest()

    def payload(self, delegate: schema.BackendDelegate) -> memoryview:
        if delegate.processed is None:
            raise Damaged("a delegate has no payload")
        if delegate.processed.location == schema.DataLocation.SEGMENT:
            return _item(self.segments, delegate.processed.index)
        return _item(self.program.backend_delegate_data, delegate.processed.index).data

    def stored_value(self, tensor: schema.Tensor) -> memoryview:
        """Starts with a constant's elements, or the initial ones of state."""
        index = tensor.data_buffer_idx
        if tensor.allocation_info:
            which = tensor.extra_tensor_info.mutable_data_segments_idx if tensor.extra_tensor_info else 0
            stored = _item(self.program.mutable_data_segments, which)
        elif not (stored := self.program.constant_segment) or not stored.offsets:
            return _item(self.program.constant_buffer, index).storage
        return _item(self.segments, stored.segment_index)[_item(stored.offsets, index) :]

    def _check(self, plan: schema.ExecutionPlan) -> None:
        references = [*plan.inputs, *plan.outputs]
        for value in (value.val for value in plan.values):
            if isinstance(value, schema.TensorList | schema.IntList | schema.OptionalTensorList):
                references += [item for item in value.items if item != -1]
            elif isinstance(value, schema.Tensor):
                if len(value.sizes) > _LARGEST_RANK or min(value.sizes, default=0) < 0:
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
    return [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]


def external_key(value: Any) -> str | None:
    """The key of a tensor whose elements are in a data file."""
    info = getattr(value, "extra_tensor_info", None)
    return info.fully_qualified_name if info and info.location == schema.TensorDataLocation.EXTERNAL else None


def read_data_file(path: Path) -> dict[str, memoryview]:
    """A `.ptd`'s blobs, by key."""
    with _mapped(path, b"FT", "an ExecuTorch data file") as data:
        whole = Flatbuffer(data)
        _, base = _DATA_HEADER.unpack(whole.bytes(0, _DATA_HEADER.size))
        root = whole.root()
        segments = [whole.bytes(base + each.number(0, "Q"), each.number(1, "Q")) for each in root.tables(1)]
        return {each.text(0): _item(segments, each.number(1, "I")) for each in root.tables(2)}


@contextmanager
def _mapped(path: Path, identifier: bytes, what: str) -> Iterator[memoryview]:
    # Opening a pipe would wait for ever.
    if not path.is_file():
        raise UsageError(
            f"cannot read {path}: {'it is not a regular file' if path.exists() else 'there is no such file'}"
        )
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
    if not 0 <= index < len(items):
        raise Damaged(f"it refers to item {index} of {len(items)}")
    return items[index]
