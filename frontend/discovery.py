"""Finds backends: the packages in `ptekit.backends`, and installed plug-ins."""

from __future__ import annotations

import pkgutil
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

import ptekit.backends
from ptekit.exir_ext.errors import PtekitError, first_line, unknown_name

if TYPE_CHECKING:
    from ptekit.exir_ext.backend import Backend

_GROUP = "ptekit.backends"


def backend_names() -> list[str]:
    """Imports none of them."""
    return sorted(_entries())


def load_backend(name: str) -> Backend:
    from ptekit.exir_ext.backend import Backend

    entries = _entries()
    if name not in entries:
        raise unknown_name("backend", name, entries)
    where = entries[name].value
    try:
        found = entries[name].load()
    except (Exception, SystemExit) as error:
        raise PtekitError(f"backend {name} failed to load from {where}: {first_line(error)}") from error
    backend = getattr(found, "BACKEND", found)
    if not isinstance(backend, Backend) or backend.name != name:
        raise PtekitError(f"{where} must be, or export as BACKEND, a Backend record named {name!r}")
    return backend


def backend_for(delegate_id: str) -> Backend | None:
    """The backend whose delegates have this id, if there is one that loads."""
    # Trying the likeliest first spares importing the others.
    for name in sorted(backend_names(), key=lambda name: name not in delegate_id.lower()):
        with suppress(PtekitError):
            if (backend := load_backend(name)).delegate_id == delegate_id:
                return backend
    return None


def _entries() -> dict[str, EntryPoint]:
    """A plug-in cannot take the name of a backend in the package."""
    folders = (module.name for module in pkgutil.iter_modules(ptekit.backends.__path__) if module.ispkg)
    built_in = (EntryPoint(name, f"{_GROUP}.{name}", _GROUP) for name in folders)
    return {entry.name: entry for entry in (*entry_points(group=_GROUP), *built_in)}
