"""Defers slow imports that ExecuTorch and PyTorch make for work that a command may never do.

Only ptekit's own processes do this. Used as a library, ptekit leaves its host's imports alone.
"""

import gc
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

from ptekit.exir_ext.patches.patch import Patch

EXIR_INIT = Patch(
    "executorch:exir",
    reason="Its `__init__` imports Dynamo, Inductor and torchao, which reading a file does not need.",
    reviewed="16e91cf6aeec",
)
DECOMPOSE_AUTO_FUNCTIONALIZED = Patch(
    "torch._inductor.fx_passes.post_grad:decompose_auto_functionalized",
    reason="ExecuTorch imports a pass of PyTorch's that imports all of Inductor for this one function.",
    reviewed="ecc749f35a67",
)
LOAD_YAML = Patch(
    "ruamel.yaml:YAML.load",
    reason="ExecuTorch reads its table of operators on import, with a parser that is written in Python.",
    reviewed="3e1530bef11b",
)

_EXIR = "executorch.exir"
# The package's `__init__` rebinds these names from submodules to functions.
_SHADOWED_SUBMODULES = ("capture", "emit")
_INDUCTOR_MODULE, _INDUCTOR_FUNCTION = DECOMPOSE_AUTO_FUNCTIONALIZED.target.split(":")
_PASS_THAT_IMPORTS_INDUCTOR = "torch.export._remove_auto_functionalized_pass"


def defer_exir() -> None:
    """Makes the `__init__` of `executorch.exir` run on the first use of a name in it, and not on import."""
    if _EXIR in sys.modules:
        return
    spec = find_spec(_EXIR)
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    package = module_from_spec(spec)

    def on_first_use(name: str) -> Any:
        # `inspect` asks for dunders, and `from package import submodule` asks for the attribute first.
        if name.startswith("__") or (name not in _SHADOWED_SUBMODULES and find_spec(f"{_EXIR}.{name}")):
            raise AttributeError(name)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = on_first_use
    sys.modules[_EXIR] = package
    vars(sys.modules["executorch"])["exir"] = package


def import_for_export() -> None:
    """Imports PyTorch and ExecuTorch as fast as it can, unless that has been done."""
    is_first = _EXIR not in sys.modules and gc.isenabled()
    if not is_first:
        _defer_inductor()
        return
    # The imports make a million objects, and nearly all of them last as long as the process.
    gc.disable()
    try:
        _defer_inductor()
        with LOAD_YAML.applied(_load_with_libyaml):
            import_module(_EXIR)
        gc.freeze()
    finally:
        gc.enable()


def _load_with_libyaml(_: Any, text: str) -> Any:
    import yaml

    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _defer_inductor() -> None:
    """Imports PyTorch's pass against a stub of Inductor's module, which imports the real one if needed."""
    if _INDUCTOR_MODULE in sys.modules:
        return
    stub = ModuleType(_INDUCTOR_MODULE)
    vars(stub)[_INDUCTOR_FUNCTION] = _decompose_if_needed
    sys.modules[_INDUCTOR_MODULE] = stub
    try:
        import_module(_PASS_THAT_IMPORTS_INDUCTOR)
    finally:
        del sys.modules[_INDUCTOR_MODULE]


def _decompose_if_needed(graph: Any) -> None:
    """Calls Inductor's function if the graph may hold an `auto_functionalized` call, also in a branch."""
    from torch._ops import HigherOrderOperator

    higher_order = (node.target for node in graph.nodes if isinstance(node.target, HigherOrderOperator))
    if any(operator.name() != "executorch_call_delegate" for operator in higher_order):
        DECOMPOSE_AUTO_FUNCTIONALIZED.original()(graph)
