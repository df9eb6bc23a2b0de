"""`ptekit.lower` and its dry run, `ptekit.explain`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ptekit.exir_ext.partition import Report
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.export.lowering import explain_request, lower_request
from ptekit.frontend.export.request import ExportRequest

P = ParamSpec("P")
T = TypeVar("T")


def _with_parameters_of(
    make_request: Callable[P, ExportRequest],
) -> Callable[[Callable[[ExportRequest], T]], Callable[P, T]]:
    """Gives a function of one request the request's own parameters, for callers, type checkers and `help`."""

    def decorate(function: Callable[[ExportRequest], T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            return function(make_request(*args, **kwargs))

        returned = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(make_request).replace(return_annotation=returned)
        _summary, _, parameters = (inspect.getdoc(make_request) or "").partition("\n")
        call.__doc__ = f"{function.__doc__}\n{parameters}"
        return call

    return decorate


@_with_parameters_of(ExportRequest)
def lower(request: ExportRequest) -> Lowered:
    """Lowers a model to an ExecuTorch program. The model and its weights are left as they are."""
    lowered = lower_request(request)
    if request.require_full:
        lowered.report.require_full()
    return lowered


@_with_parameters_of(ExportRequest)
def explain(request: ExportRequest) -> Report:
    """Returns the report that `lower` would give, without compiling. It takes ptekit's own backends only."""
    report = explain_request(request)
    if request.require_full:
        report.require_full()
    return report
