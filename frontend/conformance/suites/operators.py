"""The operator suite that ships in ExecuTorch's wheel, read as data.

Its files are tests for pytest, and their package imports ExecuTorch's own backends. So each file is run by
its path, with stand-ins for those imports, which record the model and the inputs of each test.
"""

import builtins
import inspect
import sys
import unittest
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wheel import executorch_file
from ptekit.frontend.conformance.cases import Arguments, Case

_FOLDER = "backends/test/suite/operators"
_Test = Callable[..., None]


class _Recorder:
    """Stands in for the suite's test runner, and for the base class of its tests."""

    def __init__(self) -> None:
        self.cases: list[Case] = []

    def lower_and_run_model(self, model: torch.nn.Module, inputs: Arguments, *_: Any, **__: Any) -> None:
        self.cases.append(Case(model.eval(), [tuple(inputs)]))

    _test_op = lower_and_run_model


def _unchanged(decorated: Any) -> Any:
    return decorated


_STAND_INS = {
    "pytest": SimpleNamespace(mark=SimpleNamespace(parametrize=lambda *_, **__: _unchanged)),
    "executorch.backends.test.suite.flow": SimpleNamespace(TestFlow=object),
    "executorch.backends.test.suite.operators": SimpleNamespace(
        OperatorTest=_Recorder, operator_test=_unchanged, dtype_test=_unchanged
    ),
}


@cache
def cases() -> dict[str, Case]:
    """Returns the cases by their tests' names. A test's second program is `NAME.2`, and so on."""
    paths = sorted(executorch_file(_FOLDER).glob("test_*.py"))
    if not paths:
        raise UsageError(f"the installed executorch has no operator suite in {_FOLDER}: choose other suites")
    found = {}
    for path in paths:
        for name, test in sorted(_tests_in(_load(path)).items()):
            for number, case in enumerate(_cases_of(test), start=1):
                suffix = f".{number}" if number > 1 else ""
                found[name.removeprefix("test_") + suffix] = case
    return found


def _load(path: Path) -> ModuleType:
    def import_or_stand_in(name: str, *arguments: Any, **keywords: Any) -> Any:
        return _STAND_INS.get(name) or __import__(name, *arguments, **keywords)

    module = ModuleType(f"operator_suite_{path.stem}")
    vars(module).update(__file__=str(path), __builtins__=vars(builtins) | {"__import__": import_or_stand_in})
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _tests_in(module: ModuleType) -> dict[str, _Test]:
    """Returns a file's tests, which are functions or the methods of a class."""
    classes = [
        value for value in vars(module).values() if inspect.isclass(value) and _Recorder in value.__bases__
    ]
    return {
        name: value
        for owner in (module, *classes)
        for name, value in vars(owner).items()
        if name.startswith("test_")
    }


def _cases_of(test: _Test) -> list[Case]:
    recorder = _Recorder()
    # The suite itself gives its tests no other dtype.
    offered = {
        "self": recorder,
        "test_runner": recorder,
        "flow": SimpleNamespace(quantize=False),
        "dtype": torch.float32,
    }
    with torch.random.fork_rng(devices=[]), suppress(unittest.SkipTest):
        torch.default_generator.manual_seed(0)
        test(*(offered[name] for name in inspect.signature(test).parameters))
    return recorder.cases
