"""The rules on what product code may import."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

# ptekit has its own implementation of these parts of ExecuTorch.
_REIMPLEMENTED = (
    "executorch.backends",
    "executorch.exir.backend.test",
    "executorch.codegen",
    "executorch.exir.passes.propagate_device_pass",
)
# This backend is the exception, since it only wraps ExecuTorch's.
_XNNPACK = Path("backends/xnnpack")
_INTERNALS = Path("exir_ext/executorch_internals.py")
_TORCH_INTERNALS = Path("exir_ext/torch_internals.py")
_PATCH = Path("exir_ext/patches/patch.py")
_STABLE_IN_TORCH = ("torch._ops", "torch.utils._pytree")
# The CUDA backend is built on Inductor's and Triton's internals, and is the only one that is.
_ON_INDUCTOR = Path("backends/cuda")
_INDUCTOR = ("torch._inductor", "torch._higher_order_ops.triton_kernel_wrap", "torch.utils._ordered_set")
# Operators' own names, and documented parts of Python and transformers.
_PUBLIC_IN_SPITE_OF_UNDERSCORE = re.compile(
    r"(self|cls|super\(\)|aten|torch\.ops\.\w+)\._\w+|os\._exit|.*\._(from_config|attn_implementation)"
    # transformers documents these for an implementation of experts.
    r"|.*\._(experts_implementation|apply_gate|apply_post_expert_norm)"
    # These belong to a named tuple.
    r"|.*\._(asdict|fields|replace)"
)


def violations(path: Path, source: str) -> list[str]:
    """Lists what is wrong with a file's imports. `path` is relative to the repository's root."""
    found = [(line, name, _objection(path, name)) for line, name in imported_names(source)]
    if path not in (_INTERNALS, _TORCH_INTERNALS):
        reason = f"a private attribute of a library belongs in {_TORCH_INTERNALS} or {_INTERNALS}"
        found += [(line, name, reason) for line, name in _private_attributes(path, source)]
    return [f"{path}:{line}: {name}: {reason}" for line, name, reason in found if reason]


def _private_attributes(path: Path, source: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*", node.attr):
            is_allowed = path.is_relative_to(_ON_INDUCTOR) and isinstance(node.ctx, ast.Load)
            if not (is_allowed or _PUBLIC_IN_SPITE_OF_UNDERSCORE.fullmatch(ast.unparse(node))):
                yield node.lineno, ast.unparse(node)


def imported_names(source: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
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
    if is_under("executorch.backends.xnnpack") and path.is_relative_to(_XNNPACK):
        return None
    if is_under(*_REIMPLEMENTED) or name.endswith(".PropagateDevicePass"):
        return "product code does not use ExecuTorch's backends, code generator or device pass"
    if is_under("executorch") and "._" in name and path != _INTERNALS:
        return f"private ExecuTorch names belong in {_INTERNALS}"
    is_inductor = is_under(*_INDUCTOR) and path.is_relative_to(_ON_INDUCTOR)
    is_private = is_under("torch") and "._" in name and not (is_inductor or is_under(*_STABLE_IN_TORCH))
    if is_private and path != _TORCH_INTERNALS:
        return f"private PyTorch names belong in {_TORCH_INTERNALS}"
    if is_under("unittest.mock") and path != _PATCH:
        return f"declare a Patch, from {_PATCH}, in a module named `patches`"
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
