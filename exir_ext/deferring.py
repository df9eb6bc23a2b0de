"""Puts off the slow imports that ExecuTorch and PyTorch make for what a command may never do.

Only ptekit's own processes do this. The library leaves its host's imports alone.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_EXIR = "executorch.exir"
_INDUCTORS_PASSES, _ITS_ONE_USE = "torch._inductor.fx_passes.post_grad", "decompose_auto_functionalized"
_ITS_USER = "torch.export._remove_auto_functionalized_pass"


def defer_exir() -> None:
    """Its `__init__` imports Dynamo, Inductor and torchao. It now runs on the first use of a name in it."""
    if _EXIR in sys.modules or not (spec := find_spec(_EXIR)) or not (loader := spec.loader):
        return
    package = sys.modules[_EXIR] = module_from_spec(spec)

    def on_first_use(name: str) -> Any:
        # `from package import submodule` asks for the attribute first, and `inspect` asks for dunders.
        if name.startswith("__") or (name not in ("capture", "emit") and find_spec(f"{_EXIR}.{name}")):
            raise AttributeError(name)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = on_first_use
    vars(sys.modules["executorch"])["exir"] = package


def defer_inductor() -> None:
    """ExecuTorch imports a pass of PyTorch's that imports all of Inductor, for one function."""
    if _INDUCTORS_PASSES in sys.modules:
        return
    stand_in = sys.modules[_INDUCTORS_PASSES] = ModuleType(_INDUCTORS_PASSES)
    vars(stand_in)[_ITS_ONE_USE] = _unwrap_if_needed
    try:
        import_module(_ITS_USER)
    finally:
        del sys.modules[_INDUCTORS_PASSES]


def _unwrap_if_needed(graph: Any) -> None:
    """That function rewrites PyTorch's wrappers of in-place calls, in branches too."""
    from torch._ops import HigherOrderOperator

    wrappers = (node.target for node in graph.nodes if isinstance(node.target, HigherOrderOperator))
    if any(each.name() != "executorch_call_delegate" for each in wrappers):
        getattr(import_module(_INDUCTORS_PASSES), _ITS_ONE_USE)(graph)
