"""Makes an `ExportRequest` from the flags that its fields declare."""

from collections.abc import Callable, Mapping
from dataclasses import Field, fields, replace
from functools import wraps
from typing import Any

import click

from ptekit.exir_ext.patches.lazy_imports import import_for_export
from ptekit.frontend.commands.model_flags import Command, ModelFlags, takes_model_flags
from ptekit.frontend.export.request import ExportRequest, Flag

# What click has parsed for each field of the request that has a flag.
RequestFlags = Mapping[str, Any]

_FLAGGED_FIELDS = {field.name: field for field in fields(ExportRequest) if Flag in field.metadata}


def takes_request_flags(command: Command) -> Command:
    """Gives a command MODEL and the flags of an export, which reach it as `source` and `flags`."""
    return takes_model_flags(takes_flags_of(*_FLAGGED_FIELDS)(command))


def takes_flags_of(*names: str) -> Callable[[Command], Command]:
    """Gives a command the flags of these fields of the request, which reach it as `flags`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> Any:
            flags = {name: arguments.pop(name) for name in names}
            return command(flags=flags, **arguments)

        for name in reversed(names):
            run = _option(_FLAGGED_FIELDS[name])(run)
        return run

    return decorate


def parse_flags(flags: RequestFlags) -> dict[str, Any]:
    """Returns the value that each flag gives its field of the request."""
    return {name: _FLAGGED_FIELDS[name].metadata[Flag].parse(value) for name, value in flags.items()}


def parse_request(source: ModelFlags, flags: RequestFlags) -> ExportRequest:
    """Returns the request with only the name of its model. `with_model` loads that."""
    return ExportRequest(source.model, **parse_flags(flags))


def check_options(request: ExportRequest) -> None:
    """Refuses a bad backend or option. Call it first, so that a mistake shows before any download."""
    import_for_export()
    from ptekit.frontend.export.stages import Pipeline

    Pipeline.of(request)


def with_model(request: ExportRequest, source: ModelFlags) -> ExportRequest:
    """Returns the request with its model loaded, and its calibration read."""
    loaded, calibration = source.load_with_calibration(for_task=request.task is not None)
    return replace(
        request,
        model=loaded.source,
        example_inputs=loaded.example_inputs,
        dynamic_shapes=loaded.dynamic_shapes,
        calibration=calibration,
        preprocessing=loaded.card.preprocessing,
        labels=loaded.card.labels,
        description=loaded.card.description,
    )


def _option(field: Field[Any]) -> Command:
    flag: Flag = field.metadata[Flag]
    default = field.default
    if flag.settings.get("multiple"):
        default = [default] if default else []
    return click.option(flag.name, field.name, default=default, **flag.settings)
