"""Turns PyTorch models into ExecuTorch programs for GPU backends."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptekit.exir_ext.errors import PtekitError
    from ptekit.frontend.conformance.checker import assert_conforms
    from ptekit.frontend.execution.program import Program, load
    from ptekit.frontend.export.entry_points import explain, lower
    from ptekit.frontend.export.lowered import Lowered
    from ptekit.frontend.inspection import inspect
    from ptekit.frontend.records.samples import save_samples
    from ptekit.frontend.verification import verify

__all__ = [
    "Lowered",
    "Program",
    "PtekitError",
    "assert_conforms",
    "explain",
    "inspect",
    "load",
    "lower",
    "save_samples",
    "verify",
]

# Imported on first use, so that `ptekit --help` does not wait for torch.
_HOMES = {
    "__version__": "ptekit.exir_ext.version",
    "Lowered": "ptekit.frontend.export.lowered",
    "Program": "ptekit.frontend.execution.program",
    "PtekitError": "ptekit.exir_ext.errors",
    "assert_conforms": "ptekit.frontend.conformance.checker",
    "explain": "ptekit.frontend.export.entry_points",
    "inspect": "ptekit.frontend.inspection",
    "load": "ptekit.frontend.execution.program",
    "lower": "ptekit.frontend.export.entry_points",
    "save_samples": "ptekit.frontend.records.samples",
    "verify": "ptekit.frontend.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ptekit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
