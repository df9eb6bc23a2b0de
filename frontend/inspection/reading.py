"""Gathers the findings from a file."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from executorch.exir import schema

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile, external_key, read_data_file
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.files import data_path
from ptekit.frontend.inspection.result import Inspection
from ptekit.frontend.inspection.steps import describe_value, device_name, list_steps
from ptekit.frontend.records.contents import Delegate, ExternalData, Method, NamedWeight
from ptekit.frontend.records.reader import Records


def inspect(path: str | os.PathLike[str], *, target: str | os.PathLike[str] | None = None) -> Inspection:
    """Describes any ExecuTorch program. It reads no weight, and runs nothing from the file.

    With a `target`, a family of GPUs or a file from `vulkaninfo --json`, `misfits` says what is beyond it.
    """
    file = PteFile.open(path)
    try:
        reader = _Reader(file)
        methods = Records(file).with_origins([reader.method(plan) for plan in file.program.execution_plan])
    except UsageError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    delegates = [delegate for method in methods for delegate in method.delegates]
    keys = [key for delegate in delegates if delegate.facts for key in delegate.facts.data_keys]
    values = (value.val for plan in file.program.execution_plan for value in plan.values)
    keys += filter(None, map(external_key, values))
    outside = [key for key in dict.fromkeys(keys) if key not in file.named_data]
    data, outer_sizes = _find_data(Path(path), outside)
    weights = _weights(delegates, {key: len(blob) for key, blob in file.named_data.items()} | outer_sizes)
    found = Inspection(os.fspath(path), file.size, _sizes(file, delegates), methods, data, weights=weights)
    if target is None:
        return found
    return replace(found, target=os.fspath(target), misfits=_misfits(file, os.fspath(target)))


def _misfits(file: PteFile, target: str) -> list[str]:
    checks = [
        (f"{plan.name}, delegate {number}", backend.targets.misfits(file.payload(delegate), target))
        for plan in file.program.execution_plan
        for number, delegate in enumerate(plan.delegates)
        if (backend := backend_for(delegate.id)) and backend.targets
    ]
    if not checks:
        raise UsageError("the program has no delegate whose backend knows targets")
    return [f"{where}: {text}" for where, found in checks for text in found]


class _Reader:
    def __init__(self, file: PteFile) -> None:
        self._file = file
        self._backend_for = cache(backend_for)
        # Methods may share a payload. A damaged file could make thousands do so.
        self._facts: dict[Any, Any] = {}

    def method(self, plan: schema.ExecutionPlan) -> Method:
        delegates = [self._delegate(delegate) for delegate in plan.delegates]
        devices = {entry.buffer_idx: device_name(entry) for entry in plan.non_const_buffer_device or ()}
        planned: Counter[str] = Counter()
        # Buffer 0 is not used.
        for index, size in enumerate(plan.non_const_buffer_sizes[1:], start=1):
            planned[devices.get(index, "cpu")] += max(size, 0)
        inputs, outputs = (
            [describe_value(plan.values[index].val) for index in side] for side in (plan.inputs, plan.outputs)
        )
        checks = Records(self._file).checks(plan.name)
        return Method(
            plan.name, inputs, outputs, delegates, dict(planned), list_steps(plan, delegates, checks), checks
        )

    def _delegate(self, delegate: schema.BackendDelegate) -> Delegate:
        payload, backend = self._file.payload(delegate), self._backend_for(delegate.id)
        specs = [schema.CompileSpec(spec.key, bytes(spec.value[:256])) for spec in delegate.compile_specs]
        key = (delegate.id, delegate.processed.location, delegate.processed.index, repr(specs))
        if backend and backend.describe and key not in self._facts:
            self._facts[key] = backend.describe(payload, self._file.named_data, specs)
        shown = {spec.key: _spec_text(spec.value) for spec in specs}
        return Delegate(delegate.id, shown, len(payload), self._facts.get(key))


def _spec_text(value: bytes) -> str:
    text = value.decode(errors="replace")
    return text if value.isascii() and text.isprintable() else f"0x{value.hex()}"


def _sizes(file: PteFile, delegates: list[Delegate]) -> dict[str, int]:
    program = file.program
    owners = {
        key: delegate.id for delegate in delegates if delegate.facts for key in delegate.facts.data_keys
    }
    uses = {
        entry.segment_index: f"{owners[entry.key]} data" if entry.key in owners else "other named data"
        for entry in program.named_data
    }
    if program.constant_segment and program.constant_segment.offsets:
        uses[program.constant_segment.segment_index] = "CPU weights"
    uses |= {
        stored.segment_index: "initial state" for stored in program.mutable_data_segments if stored.offsets
    }
    inline: dict[int, str] = {}
    for delegate in (delegate for plan in program.execution_plan for delegate in plan.delegates):
        is_segment = delegate.processed.location == schema.DataLocation.SEGMENT
        (uses if is_segment else inline)[delegate.processed.index] = f"{delegate.id} payloads"

    sizes = Counter({"CPU weights": sum(len(buffer.storage) for buffer in program.constant_buffer)})
    for index, use in inline.items():
        sizes[use] += len(program.backend_delegate_data[index].data)
    sizes["instructions and values"] = file.structure_size - sizes.total()
    for index, segment in enumerate(file.segments):
        sizes[uses.get(index, "unused")] += len(segment)
    sizes["padding"] = file.size - sizes.total()
    return {use: size for use, size in sizes.most_common() if size > 0}


def _weights(delegates: list[Delegate], sizes: dict[str, int]) -> list[NamedWeight]:
    """`sizes` are those of the blobs, by key. It is used up."""
    bytes_by_dtype: dict[str, Counter[str]] = defaultdict(Counter)
    for part in (part for delegate in delegates if delegate.facts for part in delegate.facts.weights):
        if part.key in sizes:
            bytes_by_dtype[part.name][part.dtype] += sizes.pop(part.key)
    found = (NamedWeight(name, list(parts), parts.total()) for name, parts in bytes_by_dtype.items())
    return sorted(found, key=lambda weight: -weight.bytes)


def _find_data(program: Path, keys: list[str]) -> tuple[ExternalData, dict[str, int]]:
    """Looks first in the file of the program's own name, then in each `.ptd` beside it. Gives sizes too."""
    sizes, files = dict[str, int](), {}
    for path in [data_path(program), *sorted(program.parent.glob("*.ptd"))] if keys else ():
        with suppress(UsageError):
            blobs = read_data_file(path) if len(sizes) < len(keys) else {}
            if found := {key: len(blobs[key]) for key in keys if key in blobs and key not in sizes}:
                files[str(path)] = sum(found.values())
                sizes |= found
    return ExternalData(keys, files, [key for key in keys if key not in sizes]), sizes
