"""Finds backends: each package in `ptekit.backends` that exports a `BACKEND` record."""

from __future__ import annotations

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

import ptekit.backends
from ptekit.exir_ext.errors import unknown_name

if TYPE_CHECKING:
    from ptekit.exir_ext.backend import Backend


def backend_names() -> list[str]:
    """Imports none of them."""
    return sorted(module.name for module in pkgutil.iter_modules(ptekit.backends.__path__) if module.ispkg)


def load_backend(name: str) -> Backend:
    if name not in backend_names():
        raise unknown_name("backend", name, backend_names())
    return import_module(f"ptekit.backends.{name}").BACKEND
