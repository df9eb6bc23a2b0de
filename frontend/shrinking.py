"""The step of a lowering that quantizes and calibrates, and the record by which `verify` can repeat it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from torch.export import ExportedProgram

from ptekit.exir_ext.channels import Channel, record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.decompose import decompose_if_opaque
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.exir_ext.quantization.calibration import samples_by_method
from ptekit.exir_ext.quantization.compress import Compression, compress
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.transforms import apply_transforms

# Named data, which the runtime ignores: a `Record` as JSON.
KEY = "ptekit_quantization_v1"
# The quantized methods, and the digest of their weights.
record_quantized: Channel[[Mapping[str, ExportedProgram], str]] = Channel()


@dataclass(frozen=True)
class Record:
    backend: str
    # The allow and block lists, which decide what is folded into a weight.
    lists: dict[str, Any]
    recipe: dict[str, Any]
    is_calibrated: bool
    digest: str

    @classmethod
    def stored_in(cls, file: PteFile) -> Self | None:
        try:
            return (
                cls(**json.loads(bytes(file.named_data[KEY][: 1 << 20]))) if KEY in file.named_data else None
            )
        except (RecursionError, TypeError, ValueError):
            raise Damaged("its record of quantization cannot be read") from None


def shrink(
    methods: Mapping[str, ExportedProgram],
    judges: Sequence[ConfiguredBackend],
    recipe: Recipe | None,
    calibration: Any,
    report: Report,
) -> dict[str, bytes]:
    """In place, for the first of ptekit's backends. Returns named data for the file."""
    is_asked = recipe is not None or calibration is not None
    if is_asked and not judges:
        raise UsageError("quantize and calibration need one of ptekit's backends")
    samples = {} if calibration is None else samples_by_method(calibration, methods)
    records = {}
    if is_asked:
        records = _follow_request(methods, judges[0], recipe, samples, report)
    elif judges and judges[0].options.needs_calibration:
        quantized(methods, judges[0], None, samples)
    for judge in judges:
        for name, program in methods.items():
            has_samples = judge is judges[0] and samples.get(name)
            if judge.options.needs_calibration and not has_samples:
                report.warnings += judge.backend.calibrate(program, judge.options, []) or []
    return records


def _follow_request(
    methods: Mapping[str, ExportedProgram],
    judge: ConfiguredBackend,
    recipe: Recipe | None,
    samples: Mapping[str, Any],
    report: Report,
) -> dict[str, bytes]:
    records = {}
    if (compression := quantized(methods, judge, recipe, samples)) and recipe:
        report.weights += compression.weights
        if all(weight.encoding == "float32" for weight in compression.weights):
            report.warnings.append("nothing was quantized: no layer has a float weight that could be")
        lists = {declared.name: getattr(judge.options, declared.name) for declared in fields(Options)}
        record = Record(judge.backend.name, lists, asdict(recipe), bool(samples), compression.digest)
        records[KEY] = json.dumps(asdict(record)).encode()
        record_quantized(methods, compression.digest)
    outcomes = [
        judge.backend.calibrate(methods[name], judge.options, calls)
        for name, calls in samples.items()
        if calls
    ]
    if recipe is None and all(outcome is None for outcome in outcomes):
        raise UsageError("calibration is for quantize, or for the Vulkan option force_fp16: give one of them")
    report.warnings += [warning for outcome in outcomes for warning in outcome or ()]
    report.warnings += [
        f"no calibration call fits the method {name}" for name, calls in samples.items() if not calls
    ]
    return records


def quantized(
    methods: Mapping[str, ExportedProgram],
    judge: ConfiguredBackend,
    recipe: Recipe | None,
    samples: Mapping[str, Any],
) -> Compression | None:
    """The backend's transforms come first, so that what is folded into a weight is rounded with it."""
    for program in methods.values():
        decompose_if_opaque(program)
        assign_debug_handles(program.graph)
        pin_listed(program.graph, judge.options)
        apply_transforms(program, judge.backend.transforms)
    if recipe is None:
        return None
    compression = compress(methods, recipe, judge.backend.encodings, samples)
    for name, program in methods.items():
        record_stage(f"{name}-quantized", program)
    return compression
