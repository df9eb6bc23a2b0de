"""Exports a case for the backend, and tells a clear refusal from a failure."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.frontend.conformance.cases import Arguments
from ptekit.frontend.conformance.outcomes import Fault, NotRight, causes, refused, where_raised, wrong
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.eager.running import copied
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.export.lowering import lower_request
from ptekit.frontend.export.quantizing import record_quantized
from ptekit.frontend.export.stages import Pipeline


@dataclass(frozen=True)
class Export:
    lowered: Lowered
    # The program with its quantized weights and activations, as the backend was given it.
    quantized: ExportedProgram | None


def export(program: ExportedProgram, calls: Sequence[Arguments], settings: Settings) -> Export:
    """Lowers a program. If that needs calibration, the calls are its samples, so none is out of range."""
    request = settings.request(program)
    pipeline = Pipeline.of(request)
    (stage,) = pipeline.backends
    if pipeline.recipe or stage.options.needs_calibration:
        request = replace(request, calibration=copied(list(calls)))
    quantized = None

    def keep_quantized(methods: Mapping[str, ExportedProgram], _digest: str) -> None:
        nonlocal quantized
        quantized = copy_program(methods["forward"])

    try:
        with record_quantized.listening(keep_quantized):
            lowered = lower_request(request)
    except PtekitError as error:
        raise _classified(error, stage.backend) from error
    return Export(lowered, quantized)


def _classified(error: PtekitError, backend: Backend) -> NotRight:
    """Returns the outcome of an export that failed. It is a refusal only if the error was deliberate."""
    first_cause = causes(error)[-1]
    if _came_from_build(error, backend):
        detail = f"build fails on what the verdict accepted: {first_line(first_cause)}"
        return wrong(Fault.EXPORT, f"{detail}{where_raised(error)}")
    if isinstance(error, UsageError) or isinstance(first_cause, PtekitError | GuardOnDataDependentSymNode):
        return refused(str(error))
    return wrong(Fault.EXPORT, f"{error}{where_raised(error)}")


def _came_from_build(error: BaseException, backend: Backend) -> bool:
    frames = (frame for cause in causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    return any(frame.f_code is backend.details.build.__code__ for frame in frames)
