"""Runs Python that ptekit has generated."""

import linecache
from typing import Any


def execute(source: str, filename: str, **scope: Any) -> dict[str, Any]:
    """Runs the source, in which the keywords are defined, and returns all the names that it ends with."""
    # This lets tracebacks and the exporter show the generated lines.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), scope)
    return scope
