import os
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

import ptekit
from ptekit.tools.lint.circles import find_circle
from ptekit.tools.lint.frontend_layers import backend_mentions, layer_violations
from ptekit.tools.lint.imports import violations

# Bazel starts a test in the folder of the repository's files.
ROOT = Path()
PRODUCT = ("__init__.py", "__main__.py", "backends", "exir_ext", "frontend")


def files(*patterns):
    found = sorted(path for pattern in patterns for path in ROOT.rglob(pattern))
    assert found
    return found


def source_files():
    return [path for path in files("*.py") if "tests" not in path.parts and not path.stem.endswith("_test")]


def check(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ruff_lint():
    check(sys.executable, "-m", "ruff", "check", "--no-cache", *files("*.py"))


def test_ruff_format():
    check(sys.executable, "-m", "ruff", "format", "--no-cache", "--diff", *files("*.py"))


def test_mypy(tmp_path):
    (scaffolded := tmp_path / "npu_backend").mkdir()
    for module in ("backend", "payload", "rules"):
        template = Template(Path(f"frontend/templates/{module}.tmpl").read_text())
        text = template.substitute(name="npu", Name="Npu", package=scaffolded.name)
        (scaffolded / f"{module}.py").write_text(text)
    modules = [scaffolded, *(Path("ptekit", path) for path in source_files())]
    config = ROOT.absolute() / "pyproject.toml"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = (sys.executable, "-m", "mypy", f"--config-file={config}", f"--cache-dir={os.devnull}", *modules)
    check(*command, cwd=Path(ptekit.__file__).parents[1], env=environment | {"MYPYPATH": str(tmp_path)})


def test_buildifier():
    starlark = files("*.bazel", "*.BUILD", "*.bzl", "WORKSPACE")
    check(os.environ["BUILDIFIER"], "--mode=check", "--lint=warn", *starlark)


def product():
    sources = {path: path.read_text() for path in source_files() if path.parts[0] in PRODUCT}
    assert len(sources) > 50
    return sources


def test_product_imports():
    assert [found for path, source in product().items() for found in violations(path, source)] == []


def frontend():
    return {path: source for path, source in product().items() if path.parts[0] == "frontend"}


def test_the_frontends_imports_run_downwards():
    assert [found for path, source in frontend().items() for found in layer_violations(path, source)] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("execution/x.py", "from ptekit.frontend.export.request import ExportRequest"),
        ("tasks/x.py", "def f():\n    from ptekit.frontend.export import tracing"),
        ("bundling/x.py", "from ptekit.frontend.profiling import findings"),
        ("tuning/x.py", "from ptekit.frontend.profiling import findings"),
        ("export/x.py", "from ptekit.frontend.tasks import text_generation"),
        ("new_part/x.py", ""),
    ],
)
def test_an_import_against_the_layers_is_found(path, source):
    assert len(list(layer_violations(Path("frontend", path), source))) == 1


def test_the_frontend_names_no_backend():
    names = [path.parent.name for path in Path("backends").glob("*/__init__.py")]
    assert list(backend_mentions(Path("x.py"), "is_cpu = name == 'XnnpackBackend'", names))
    assert [found for item in frontend().items() for found in backend_mentions(*item, names)] == []


def test_no_imports_run_in_a_circle():
    assert find_circle(product()) == []


@pytest.mark.parametrize(
    "sources",
    [
        {"a.py": "import ptekit.b", "b.py": "if TYPE_CHECKING:\n    from ptekit.a import A"},
        {"a.py": "from ptekit import b", "b.py": "def f():\n    import ptekit.a"},
        {"a.py": "from ptekit.b.x import X", "b/x.py": "", "b/y.py": "from ptekit.a import A"},
        {"b/__init__.py": "from ptekit.b.x import X", "b/x.py": "from ptekit.b import Y"},
    ],
)
def test_a_circle_is_found(sources):
    assert len(find_circle({Path(name): source for name, source in sources.items()})) == 3


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("backends/a/x.py", "from executorch.backends.vulkan import VulkanPartitioner"),
        ("backends/a/x.py", "from executorch import backends"),
        ("frontend/x.py", "import executorch.codegen.gen"),
        ("frontend/x.py", "importlib.import_module('executorch.exir.backend.test.demos')"),
        ("exir_ext/x.py", "def f():\n    from executorch.exir.passes import propagate_device_pass"),
        ("exir_ext/x.py", "from executorch.exir._serialize import x"),
        ("exir_ext/x.py", "from torch._subclasses import FakeTensorMode"),
        ("exir_ext/x.py", "from torch._inductor import config"),
        ("exir_ext/x.py", "erased = node._erased"),
        ("backends/cuda/x.py", "program._state_dict = {}"),
        ("exir_ext/x.py", "import ptekit.backends"),
        ("backends/a/x.py", "from ptekit.backends import ab"),
        ("backends/a/x.py", "from ptekit.frontend.cli import main"),
        ("frontend/x.py", "from ptekit.backends.vulkan import BACKEND"),
        ("frontend/x.py", "from unittest import mock"),
    ],
)
def test_forbidden_imports_are_found(path, source):
    assert len(violations(Path(path), source)) == 1


@pytest.mark.parametrize("lock", ["requirements.lock", "tools/toolchain.lock"])
def test_locks_hold_no_addresses(lock):
    assert "://" not in Path(lock).read_text()
