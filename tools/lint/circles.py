"""Finds imports that run in a circle, between modules or between the packages that hold them."""

from collections import defaultdict
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from ptekit.tools.lint.imports import imported_names

# The parts of a module's path. That of a package ends in `__init__`.
Module = tuple[str, ...]


def find_circle(sources: Mapping[Path, str]) -> list[str]:
    """One circle, or nothing. Imports inside functions, and those for types alone, count too."""
    modules = {("ptekit", *path.with_suffix("").parts): source for path, source in sources.items()}
    needs: dict[str, set[str]] = defaultdict(set)
    for module, source in modules.items():
        for _, name in imported_names(source):
            if (other := _home(tuple(name.split(".")), modules)) and other != module:
                # The two siblings at which their paths part.
                depth = next(
                    index for index, pair in enumerate(zip(module, other, strict=False)) if len(set(pair)) > 1
                )
                needs[".".join(module[: depth + 1])].add(".".join(other[: depth + 1]))
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def _home(name: Module, modules: Mapping[Module, str]) -> Module | None:
    """The module that a dotted name is, or is in."""
    candidates = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
    return next((module for module in candidates if module in modules), None)
