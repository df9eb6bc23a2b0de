"""Steers ExecuTorch's lookup of a backend, for which it has no registry."""

from ptekit.exir_ext.patches.patch import Patch

BACKEND_LOOKUP = Patch(
    "executorch.exir.backend:backend_api",
    reason="It finds a backend by class name in `BackendDetails.__subclasses__()`, and takes the first match "
    "in one place and the last in another. So ptekit reorders the classes that share a name with its own.",
    reviewed="6c79ce0dc94c",
)


def make_last_subclass(cls: type) -> None:
    """Moves a class to the end of its bases' `__subclasses__()`, and changes nothing else.

    The order has to last, since ExecuTorch does its lookup after ptekit's partitioner has returned.
    """
    cls.__bases__ = cls.__bases__
