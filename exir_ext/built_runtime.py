"""Finds the shared library of a delegate that the backend's user has built."""

import json
import os
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.running import Runtime

# A plug-in declares its backend as an entry point of this group.
ENTRY_POINT_GROUP = "ptekit.backends"


def find_built_runtime(name: str) -> Runtime | None:
    """Returns the runtime with the named backend's delegate, or None if that has not been built.

    The library is the one that `PTEKIT_NAME_RUNTIME` names. Without that variable, it is
    `build/libNAME_delegate.so` in the folder from which the backend was installed as a plug-in.
    """
    variable = f"PTEKIT_{name.upper()}_RUNTIME"
    named = os.environ.get(variable)
    if named and not os.path.isfile(named):
        raise UsageError(f"{variable} is set to {named}, which is no file")
    library = Path(named).absolute() if named else _built_in_source_folder(name)
    if library is None:
        return None
    return Runtime(f"ExecuTorch's runtime with {library}", libraries=(str(library),))


def _built_in_source_folder(name: str) -> Path | None:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        # An installer records there the folder, archive or repository that it was given.
        record = entry.dist and entry.dist.read_text("direct_url.json")
        source = urlsplit(json.loads(record)["url"] if record else "")
        library = Path(unquote(source.path), "build", f"lib{name}_delegate.so")
        # The folder may have been a temporary one, whose name another user has taken since.
        if source.scheme == "file" and library.is_file() and library.stat().st_uid in (0, os.getuid()):
            return library
    return None
