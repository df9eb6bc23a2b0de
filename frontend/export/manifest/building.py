"""Builds a manifest, and stores it in its program.

The program is emitted with an empty constant method, which is filled in last. So the manifest can state what
is known only after emission, such as the planned memory and the digest of the weights file.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from importlib.metadata import version
from operator import or_
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.executorch_internals import data_files, program_size
from ptekit.exir_ext.kernels.needs import Needs, is_built_in
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.payload_facts import TANH_GELU
from ptekit.exir_ext.program.emit import set_constant_text
from ptekit.exir_ext.program.weights_file import without_weights
from ptekit.exir_ext.pte.files import PteFile, constant_results
from ptekit.exir_ext.version import __version__
from ptekit.frontend.export.manifest.methods import method_entry
from ptekit.frontend.export.manifest.photos import photo_steps
from ptekit.frontend.files import Contents, data_suffix, size_and_sha256
from ptekit.frontend.inspection.reading import read_methods
from ptekit.frontend.records.contents import Delegate, Method
from ptekit.frontend.records.manifest import layout, storage
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.models.descriptions import Description


def add_manifest(
    program: ExecutorchProgramManager,
    description: Description,
    companions: Mapping[str, bytes],
    backends: Sequence[Backend],
    report: Report,
) -> dict[str, Any]:
    """Fills in the program's constant method for the manifest, and returns the manifest as JSON data."""
    outline = without_weights(program, backends)
    records = Records(outline)
    methods = [method for method in read_methods(outline) if method.name in program.methods]
    delegates = [delegate for method in methods for delegate in method.delegates]
    entries = {
        method.name: method_entry(
            method, records.signature(method), description.output_names.get(method.name, ())
        )
        for method in methods
    }
    processing = description.processing
    before = [*photo_steps(records, methods), *(step.as_json() for step in processing.before)]
    weight_bytes = max(program_size(program) - outline.size, 0) + sum(map(len, data_files(program).values()))
    manifest = layout.Manifest(
        format=layout.FORMAT,
        version=layout.VERSION,
        exporter=f"ptekit {__version__}",
        task=description.task,
        runner=records.task.runner if records.task else None,
        source=description.source,
        precision=_precision(description, records, delegates, report),
        methods=entries,
        constants=_constants(outline),
        preprocessing=[layout.StepData(step) for step in before],
        postprocessing=[layout.StepData(step.as_json()) for step in processing.after],
        tokenizer=description.tokenizer,
        requires=_requirements(outline, companions, delegates),
        memory=_memory(weight_bytes, methods, entries),
        files=_files(program, companions),
        labels=records.labels or None,
    )
    data = asdict(manifest)
    set_constant_text(program, storage.METHOD, storage.manifest_text(data))
    return data


def _precision(
    description: Description, records: Records, delegates: Sequence[Delegate], report: Report
) -> layout.Precision:
    encodings: Counter[str] = Counter()
    for weight in report.weights:
        encodings[weight.encoding] += weight.bytes
    approximations = {name for each in delegates if each.facts for name in each.facts.approximations}
    return layout.Precision(
        dtype=description.dtype,
        quantize=records.quantization.recipe["scheme"] if records.quantization else None,
        weight_encodings=dict(sorted(encodings.items())),
        # Only a runtime that is older than the required one lacks the exact GELU.
        approximations=sorted(approximations - {TANH_GELU}),
    )


def _constants(file: PteFile) -> dict[str, Any]:
    return {
        name: results[0] if len(results) == 1 else results
        for name, results in sorted(constant_results(file).items())
        if name != storage.METHOD
    }


def _requirements(
    file: PteFile, companions: Mapping[str, bytes], delegates: Sequence[Delegate]
) -> layout.Requirements:
    others = [
        PteFile(contents) for suffix, contents in companions.items() if suffix.endswith(storage.PROGRAM)
    ]
    needs = Needs.of_programs(each.program for each in (file, *others))
    device_needs = [each.facts.needs for each in delegates if each.facts and each.facts.needs]
    return layout.Requirements(
        executorch=version("executorch").partition("+")[0],
        backends=[
            layout.BackendEntry(name, _targets([each for each in delegates if each.id == name]))
            for name in needs.delegates
        ],
        cpu_kernels=[name for name in needs.operators if not is_built_in(name)],
        gpu=reduce(or_, device_needs) if device_needs else None,
    )


def _targets(delegates: Sequence[Delegate]) -> list[str] | None:
    """Returns the GPUs that all of one backend's delegates fit, or were compiled for."""
    facts = [delegate.facts for delegate in delegates if delegate.facts]
    named = [each.needs.fits if each.needs else each.details.get("targets") for each in facts]
    lists = [names for names in named if names is not None]
    if not lists:
        return None
    return [target for target in lists[0] if all(target in names for names in lists)]


def _memory(
    weight_bytes: int, methods: Sequence[Method], entries: Mapping[str, layout.MethodEntry]
) -> layout.Memory:
    state_bytes = sum(each.facts.state_bytes for method in methods for each in method.delegates if each.facts)
    return layout.Memory(
        weight_bytes=weight_bytes,
        working_bytes=sum(method.allocated_bytes for method in methods) + state_bytes,
        is_complete=all(entry.memory.delegate_bytes is not None for entry in entries.values()),
    )


def _files(program: ExecutorchProgramManager, companions: Mapping[str, bytes]) -> dict[str, layout.FileEntry]:
    data = data_files(program)
    others: dict[str, Contents] = {data_suffix(name, data): file.write_to_file for name, file in data.items()}
    others |= companions
    entries = {suffix: layout.FileEntry(*size_and_sha256(contents)) for suffix, contents in others.items()}
    return {storage.PROGRAM: layout.FileEntry(bytes=None, sha256=None), **entries}
