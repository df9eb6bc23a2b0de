"""Turns PyTorch models into ExecuTorch programs for GPU backends."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptekit.exir_ext.errors import PtekitError
    from ptekit.frontend.inspection import inspect
    from ptekit.frontend.lowered import Lowered
    from ptekit.frontend.lowering import explain, lower
    from ptekit.frontend.running.loaded import Program, load
    from ptekit.frontend.samples import save_samples
    from ptekit.frontend.verification import verify

__all__ = [
    "Lowered",
    "Program",
    "PtekitError",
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
    "Lowered": "ptekit.frontend.lowered",
    "Program": "ptekit.frontend.running.loaded",
    "PtekitError": "ptekit.exir_ext.errors",
    "explain": "ptekit.frontend.lowering",
    "inspect": "ptekit.frontend.inspection",
    "load": "ptekit.frontend.running.loaded",
    "lower": "ptekit.frontend.lowering",
    "save_samples": "ptekit.frontend.samples",
    "verify": "ptekit.frontend.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ptekit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
