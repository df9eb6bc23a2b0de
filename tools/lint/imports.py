"""The rules on what product code may import."""

import ast
from collections.abc import Iterator
from pathlib import Path

# ptekit is its own implementation of these.
_STOCK = (
    "executorch.backends",
    "executorch.exir.backend.test",
    "executorch.codegen",
    "executorch.exir.passes.propagate_device_pass",
)
_INTERNALS = Path("exir_ext/executorch_internals.py")


def violations(path: Path, source: str) -> list[str]:
    """`path` is relative to the repository's root."""
    return [
        f"{path}:{line}: {name}: {reason}"
        for line, name in _imported_names(ast.parse(source))
        if (reason := _objection(path, name))
    ]


def _imported_names(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (
                (node.lineno, str(arg.value)) for arg in node.args[:1] if isinstance(arg, ast.Constant)
            )


def _objection(path: Path, name: str) -> str | None:
    def is_under(*packages: str) -> bool:
        return any(f"{name}.".startswith(f"{package}.") for package in packages)

    layer = path.parts[0]
    if is_under(*_STOCK) or name.endswith(".PropagateDevicePass"):
        return "product code does not use stock's backends, code generator or device pass"
    if is_under("executorch") and "._" in name and path != _INTERNALS:
        return f"private ExecuTorch names belong in {_INTERNALS}"
    if is_under("ptekit.tests", "ptekit.tools", "ptekit.benchmarks"):
        return "it is not in the wheel"
    if layer in ("exir_ext", "backends") and is_under("ptekit.frontend"):
        return "imports run from frontend to backends to exir_ext"
    if layer == "exir_ext" and is_under("ptekit.backends"):
        return "exir_ext knows no backend"
    own_backend = f"ptekit.backends.{path.parts[1]}" if layer == "backends" else ""
    if name.startswith("ptekit.backends.") and not is_under(own_backend):
        return "only a backend itself knows its name"
    return None
