"""Finds backends: the packages in `ptekit.backends`, and installed plug-ins."""

from __future__ import annotations

import pkgutil
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

import ptekit.backends
from ptekit.exir_ext.built_runtime import ENTRY_POINT_GROUP
from ptekit.exir_ext.errors import PtekitError, first_line, unknown_name

if TYPE_CHECKING:
    from ptekit.exir_ext.backend import Backend


def backend_names() -> list[str]:
    """Returns the names of all backends, without importing any."""
    return sorted(_entries())


def load_backend(name: str) -> Backend:
    from ptekit.exir_ext.backend import Backend

    entries = _entries()
    if name not in entries:
        raise unknown_name("backend", name, entries)
    where = entries[name].value
    try:
        loaded = entries[name].load()
    except (Exception, SystemExit) as error:
        raise PtekitError(f"backend {name} failed to load from {where}: {first_line(error)}") from error
    backend = getattr(loaded, "BACKEND", loaded)
    if not isinstance(backend, Backend) or backend.name != name:
        raise PtekitError(f"{where} must be, or export as BACKEND, a Backend record named {name!r}")
    return backend


def backend_for(delegate_id: str) -> Backend | None:
    """Returns the backend whose delegates have this id, if there is one that loads."""
    # A backend whose name is part of the id is tried first, which usually spares importing the others.
    for name in sorted(backend_names(), key=lambda name: name not in delegate_id.lower()):
        with suppress(PtekitError):
            if (backend := load_backend(name)).delegate_id == delegate_id:
                return backend
    return None


def _entries() -> dict[str, EntryPoint]:
    """Returns each backend's entry point by its name. A built-in backend hides a plug-in of that name."""
    folders = (module.name for module in pkgutil.iter_modules(ptekit.backends.__path__) if module.ispkg)
    built_in = (EntryPoint(name, f"ptekit.backends.{name}", ENTRY_POINT_GROUP) for name in folders)
    return {entry.name: entry for entry in (*entry_points(group=ENTRY_POINT_GROUP), *built_in)}
