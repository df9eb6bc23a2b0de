"""The rules on the frontend's own structure: its layers, and that it names no backend."""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ptekit.tools.lint.imports import imported_names

# From the bottom up. A part may import those in earlier rows, and none in its own row.
LAYERS = (
    ("signals", "exiting", "json_text", "patches", "discovery"),
    ("files", "scaffold"),
    ("eager", "records"),
    ("sources", "inspection"),
    ("execution",),
    ("tasks", "profiling", "bundling"),
    ("export",),
    ("verification", "tuning"),
    ("conformance",),
    ("commands",),
    ("cli",),
)
_ROWS = {part: row for row, parts in enumerate(LAYERS) for part in parts}
# These are tools of their own, which only a command may import.
_TOOLS = ("profiling", "bundling", "verification", "tuning", "conformance")
# The one exception: conformance compares results in the way that `verify` does.
_TOOL_ON_TOOL = ("conformance", "verification")


def layer_violations(path: Path, source: str) -> Iterator[str]:
    """Yields each import of a frontend file that runs upwards or sideways. `path` starts at the root."""
    part = path.with_suffix("").parts[1]
    if part not in _ROWS:
        if part != "__init__":
            yield f"{path}: give {part} a place in LAYERS"
        return
    for line, name in imported_names(source):
        if not name.startswith("ptekit.frontend."):
            continue
        imported = name.split(".")[2]
        if _is_one_task(name):
            yield f"{path}:{line}: {name}: a task is found by its name, and nothing imports it"
        elif imported == part:
            continue
        elif imported in _TOOLS and part != "commands" and (part, imported) != _TOOL_ON_TOOL:
            yield f"{path}:{line}: {name}: only a command imports {imported}"
        elif _ROWS.get(imported, len(LAYERS)) >= _ROWS[part]:
            yield f"{path}:{line}: {name}: {part} imports only the layers below it"


def backend_mentions(path: Path, source: str, backends: Collection[str]) -> Iterator[str]:
    """Yields each string of a file, other than a docstring, that names a backend or its delegate."""
    pattern = re.compile(rf"\b({'|'.join(backends)})(backend)?\b", re.IGNORECASE)
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
        if is_text and (mention := pattern.search(ast.unparse(node))):
            yield f"{path}:{getattr(node, 'lineno', 0)}: {mention[0]}: the frontend names no backend"


def _is_one_task(name: str) -> bool:
    """Says whether a dotted name is in one of the modules that lie directly in `tasks/`."""
    parts = name.split(".")
    return parts[2] == "tasks" and len(parts) > 3 and Path("frontend/tasks", f"{parts[3]}.py").is_file()
