"""Reads a `.pte` file into an `Inspection`."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from executorch.exir import schema

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.payload_facts import PayloadFacts
from ptekit.exir_ext.pte.files import PteFile, external_key
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.exir_ext.pte.weights import recorded_weight_keys
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.inspection.data_files import find_external_data
from ptekit.frontend.inspection.result import Inspection
from ptekit.frontend.inspection.steps import describe_value, device_name, list_steps
from ptekit.frontend.records.contents import Delegate, Method, NamedWeight
from ptekit.frontend.records.reader import Records

# Only this much of the value of each compile spec is read.
_MAX_SPEC_BYTES = 256


def inspect(path: str | os.PathLike[str], *, target: str | os.PathLike[str] | None = None) -> Inspection:
    """Describes any ExecuTorch program. It reads no weight, and runs nothing from the file.

    `target` is a family of GPUs, or a file from `vulkaninfo --json`. If it is given, the result's `misfits`
    lists whatever the program needs and that device lacks.
    """
    file = PteFile.open(path)
    try:
        methods = read_methods(file)
        recorded_keys = recorded_weight_keys(file)
    except UsageError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    delegates = [delegate for method in methods for delegate in method.delegates]
    used_keys = dict.fromkeys([*_data_keys(file, delegates), *recorded_keys])
    external_keys = [key for key in used_keys if key not in file.named_data]
    external_data, external_sizes = find_external_data(Path(path), external_keys)
    blob_sizes = {key: len(blob) for key, blob in file.named_data.items()} | external_sizes
    inspection = Inspection(
        file=os.fspath(path),
        size_bytes=file.size,
        sizes=_sizes_by_use(file, delegates),
        methods=methods,
        external_data=external_data,
        weights=_weights(delegates, blob_sizes),
    )
    if target is None:
        return inspection
    return replace(inspection, target=os.fspath(target), misfits=_misfits(file, os.fspath(target)))


def read_methods(file: PteFile) -> list[Method]:
    reader = _MethodReader(file)
    return Records(file).with_origins([reader.method(plan) for plan in file.program.execution_plan])


def _data_keys(file: PteFile, delegates: list[Delegate]) -> list[str]:
    """Returns the key of each blob of named data that the delegates or the CPU's tensors use."""
    keys: list[str] = []
    for delegate in delegates:
        if delegate.facts:
            keys += delegate.facts.data_keys
    for plan in file.program.execution_plan:
        keys += filter(None, (external_key(value.val) for value in plan.values))
    return keys


def _misfits(file: PteFile, target: str) -> list[str]:
    misfits = []
    has_checked_any = False
    for plan in file.program.execution_plan:
        for number, delegate in enumerate(plan.delegates):
            backend = backend_for(delegate.id)
            if backend and backend.targets:
                has_checked_any = True
                for text in backend.targets.misfits(file.payload(delegate), target):
                    misfits.append(f"{plan.name}, delegate {number}: {text}")
    if not has_checked_any:
        raise UsageError("the program has no delegate whose backend knows targets")
    return misfits


class _MethodReader:
    """Describes the methods of one file."""

    def __init__(self, file: PteFile) -> None:
        self._file = file
        self._backend_for = cache(backend_for)
        # Each payload is read once, since methods may share it. A damaged file could make thousands do so.
        self._facts: dict[tuple[object, ...], PayloadFacts] = {}

    def method(self, plan: schema.ExecutionPlan) -> Method:
        delegates = [self._delegate(delegate) for delegate in plan.delegates]
        devices = {entry.buffer_idx: device_name(entry) for entry in plan.non_const_buffer_device or ()}
        planned_bytes: Counter[str] = Counter()
        # Buffer 0 is not used.
        for index, size in enumerate(plan.non_const_buffer_sizes[1:], start=1):
            planned_bytes[devices.get(index, "cpu")] += max(size, 0)
        checks = Records(self._file).checks(plan.name)
        return Method(
            name=plan.name,
            inputs=[describe_value(plan.values[index].val) for index in plan.inputs],
            outputs=[describe_value(plan.values[index].val) for index in plan.outputs],
            delegates=delegates,
            planned_bytes=dict(planned_bytes),
            steps=list_steps(plan, delegates, checks),
            checks=checks,
        )

    def _delegate(self, delegate: schema.BackendDelegate) -> Delegate:
        payload = self._file.payload(delegate)
        backend = self._backend_for(delegate.id)
        specs = [
            schema.CompileSpec(spec.key, bytes(spec.value[:_MAX_SPEC_BYTES]))
            for spec in delegate.compile_specs
        ]
        key = (delegate.id, delegate.processed.location, delegate.processed.index, repr(specs))
        if backend and backend.describe and key not in self._facts:
            self._facts[key] = backend.describe(payload, self._file.named_data, specs)
        spec_texts = {spec.key: _spec_text(spec.value) for spec in specs}
        return Delegate(delegate.id, spec_texts, len(payload), self._facts.get(key))


def _spec_text(value: bytes) -> str:
    text = value.decode(errors="replace")
    return text if value.isascii() and text.isprintable() else f"0x{value.hex()}"


def _sizes_by_use(file: PteFile, delegates: list[Delegate]) -> dict[str, int]:
    """Divides the file's bytes by what they are used for, with the largest use first."""
    program = file.program
    owner_by_key: dict[str, str] = {}
    for delegate in delegates:
        if delegate.facts:
            owner_by_key |= dict.fromkeys(delegate.facts.data_keys, delegate.id)

    segment_uses = {}
    for entry in program.named_data:
        is_owned = entry.key in owner_by_key
        segment_uses[entry.segment_index] = (
            f"{owner_by_key[entry.key]} data" if is_owned else "other named data"
        )
    if program.constant_segment and program.constant_segment.offsets:
        segment_uses[program.constant_segment.segment_index] = "CPU weights"
    for state in program.mutable_data_segments:
        if state.offsets:
            segment_uses[state.segment_index] = "initial state"
    # A payload is either a segment, or inline in the flatbuffer.
    inline_uses = {}
    for plan in program.execution_plan:
        for stored in plan.delegates:
            if stored.processed.location == schema.DataLocation.SEGMENT:
                segment_uses[stored.processed.index] = f"{stored.id} payloads"
            else:
                inline_uses[stored.processed.index] = f"{stored.id} payloads"

    sizes = Counter({"CPU weights": sum(len(buffer.storage) for buffer in program.constant_buffer)})
    for index, use in inline_uses.items():
        sizes[use] += len(program.backend_delegate_data[index].data)
    sizes["instructions and values"] = file.structure_size - sizes.total()
    for index, segment in enumerate(file.segments):
        sizes[segment_uses.get(index, "unused")] += len(segment)
    sizes["padding"] = file.size - sizes.total()
    return {use: size for use, size in sizes.most_common() if size > 0}


def _weights(delegates: list[Delegate], blob_sizes: dict[str, int]) -> list[NamedWeight]:
    """Returns the delegates' weights, largest first. A blob counts toward the first weight that uses it."""
    uncounted = dict(blob_sizes)
    bytes_by_name_and_dtype: dict[str, Counter[str]] = defaultdict(Counter)
    for delegate in delegates:
        if not delegate.facts:
            continue
        for part in delegate.facts.weights:
            if part.key in uncounted:
                bytes_by_name_and_dtype[part.name][part.dtype] += uncounted.pop(part.key)
    weights = [
        NamedWeight(name, list(by_dtype), by_dtype.total())
        for name, by_dtype in bytes_by_name_and_dtype.items()
    ]
    return sorted(weights, key=lambda weight: -weight.bytes)
