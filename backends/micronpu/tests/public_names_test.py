"""The backend uses nothing of ptekit that a vendor's own package could not."""

import ast
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from ptekit.backends import micronpu

SOURCES = sorted(Path(micronpu.__file__).parent.glob("*.py"))


def is_public(module, name):
    """The public names are in the `__all__` of `ptekit.exir_ext.backend` and of each package beside it."""
    loaded = import_module(module)
    is_package = module.rpartition(".")[0] == "ptekit.exir_ext" and hasattr(loaded, "__path__")
    return (is_package or module == "ptekit.exir_ext.backend") and name in getattr(loaded, "__all__", ())


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    used = []
    # The imported modules, by the names that the source gives them.
    modules = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            used += [(alias.name, "*") for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ptekit"):
            exec(ast.unparse(node), imported := {})
            for alias in node.names:
                if isinstance(value := imported[alias.asname or alias.name], ModuleType):
                    modules[alias.asname or alias.name] = value.__name__
                else:
                    used.append((node.module, alias.name))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    used += [
        (modules[name], node.attr) for node in attributes if (name := ast.unparse(node.value)) in modules
    ]
    return [
        f"{module}.{name}"
        for module, name in used
        if module.startswith("ptekit")
        and not module.startswith(micronpu.__name__)
        and not is_public(module, name)
    ]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_a_file_uses_only_public_names(path):
    assert private_names(path.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "from ptekit.exir_ext.errors import PtekitError",
        "from ptekit.exir_ext.backend import Layer",
        "from ptekit.exir_ext.memory.arena import plan_arena",
        "from ptekit.exir_ext import memory as m; m.arena.plan_arena",
        "from ptekit.exir_ext.graph import programs; programs.constants",
        "import ptekit.exir_ext.named_data.blobs",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)
