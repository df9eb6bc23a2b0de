"""Every declared patch still matches its library, and none outlives an export."""

import hashlib
import inspect
import json
import re
import textwrap
from importlib import import_module, resources
from pathlib import Path
from types import ModuleType

import pytest
import torch
from ruamel.yaml import YAML

import ptekit
from ptekit.exir_ext.patches import lazy_imports
from ptekit.exir_ext.patches.patch import Patch
from ptekit.exir_ext.patches.stack_traces import cheap_stack_traces
from ptekit.tests.support.models import Function, randn

ROOT = Path(ptekit.__file__).parent
SOURCES = [
    path.relative_to(ROOT)
    for layer in ("exir_ext", "backends", "frontend")
    for path in sorted((ROOT / layer).rglob("*.py"))
    if "tests" not in path.relative_to(ROOT).parts
]


def holds_patches(source: Path) -> bool:
    return "patches" in source.with_suffix("").parts


def declared_patches() -> list[Patch]:
    """Returns the module-level patches of every product module or package that is named `patches`."""
    patches = []
    for source in filter(holds_patches, SOURCES):
        name = ".".join(("ptekit", *source.with_suffix("").parts)).removesuffix(".__init__")
        patches += [value for value in vars(import_module(name)).values() if isinstance(value, Patch)]
    return list(dict.fromkeys(patches))


PATCHES = declared_patches()


def library_source(patch: Patch) -> str:
    """Returns the library's text that a patch depends on.

    For a function, a class or one of the library's own modules, that is its source. A constant or an imported
    module has no source of its own, so the text is each line of its owner that names it.
    """
    owner, name = patch.location()
    value = getattr(owner, name)
    if isinstance(value, property):
        value = value.fget
    library = re.split(r"[.:]", patch.target)[0]
    is_foreign_module = isinstance(value, ModuleType) and value.__name__.partition(".")[0] != library
    if not is_foreign_module:
        try:
            return inspect.getsource(value)
        except (OSError, TypeError):
            pass
    lines = inspect.getsource(owner).splitlines(keepends=True)
    return "".join(line for line in lines if re.search(rf"\b{name}\b", line))


def assert_reviewed(patch: Patch) -> None:
    source = library_source(patch)
    assert source, f"the library has no source for {patch.target}"
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    assert digest == patch.reviewed, (
        f"The library's source for {patch.target} has changed. Check that the patch is still needed and "
        f'still right, then set reviewed="{digest}". Its reason: {patch.reason}'
    )


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.target)
def test_a_patch_was_reviewed_against_the_installed_library(patch):
    assert patch.reason
    assert_reviewed(patch)


def test_patches_are_found_and_none_is_declared_elsewhere():
    assert "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_expr" in {
        patch.target for patch in PATCHES
    }
    texts = {source: (ROOT / source).read_text() for source in SOURCES}
    declarations = {source: len(re.findall(r"\bPatch\(", text)) for source, text in texts.items()}
    assert [source for source, count in declarations.items() if count and not holds_patches(source)] == []
    # A patch inside a function or a list would escape the review.
    assert sum(declarations.values()) == len(PATCHES)


LIBRARY = """
    import json

    LIMIT = 1

    def function():
        return 1

    def user():
        return json.dumps

    class Class:
        @staticmethod
        def method():
            return 2
"""


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("function", "return 1", "return 10"),
        ("Class.method", "return 2", "return 20"),
        ("LIMIT", "LIMIT = 1", "LIMIT = 10"),
        ("json", "json.dumps", "json.load"),
    ],
)
def test_the_review_fails_when_the_target_changes_and_only_then(name, old, new, tmp_path, monkeypatch):
    releases = {
        "first": LIBRARY,
        "grown": f"{LIBRARY}\n    OTHER = 3\n",
        "changed": LIBRARY.replace(old, new),
    }
    modules = {release: f"{release}_{name.replace('.', '_')}" for release in releases}
    for release, text in releases.items():
        (tmp_path / f"{modules[release]}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)

    def patch_of(release, digest):
        return Patch(f"{modules[release]}:{name}", reason="It is slow.", reviewed=digest)

    with pytest.raises(AssertionError, match="Its reason: It is slow") as failure:
        assert_reviewed(patch_of("first", ""))
    digest = re.search(r'reviewed="(\w+)"', str(failure.value))[1]
    assert_reviewed(patch_of("first", digest))
    assert_reviewed(patch_of("grown", digest))
    with pytest.raises(AssertionError, match="has changed"):
        assert_reviewed(patch_of("changed", digest))


def test_a_patch_ends_with_its_block_and_a_missing_target_is_named():
    original = json.dumps
    with pytest.raises(ZeroDivisionError), Patch("json:dumps", reason="", reviewed="").applied(repr):
        assert json.dumps is repr
        raise ZeroDivisionError
    assert json.dumps is original
    with pytest.raises(ptekit.PtekitError, match="this release of json: it has no json:missing"):
        Patch("json:missing", reason="", reviewed="").original()


def test_both_parsers_read_executorch_s_table_of_operators_alike():
    text = resources.files("executorch.exir.dialects.edge").joinpath("edge.yaml").read_text()
    assert lazy_imports._load_with_libyaml(None, text) == YAML(typ="safe").load(text)


def test_cheap_stack_traces_are_pytorch_s_own():
    model = torch.nn.Sequential(torch.nn.Linear(5, 5), Function(lambda x: x.cos()))

    def stack_traces():
        return [node.stack_trace for node in torch.export.export(model, (randn(5),)).graph.nodes]

    with cheap_stack_traces():
        cheap = stack_traces()
    assert cheap == stack_traces() and "linear.py" in "".join(filter(None, cheap))


def current_targets() -> dict[str, object]:
    return {patch.target: inspect.getattr_static(*patch.location()) for patch in PATCHES}


def replaced_since(before: dict[str, object]) -> list[str]:
    return [target for target, value in current_targets().items() if value is not before[target]]


@pytest.mark.parametrize("backend", ["vulkan", "cuda"])
def test_an_export_restores_every_target_even_if_it_fails(backend, monkeypatch):
    # A cached library would need no patch.
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", "off")
    before = current_targets()
    ptekit.lower(Function(lambda x: x.cos() * 11), (randn(5),), backend)
    assert replaced_since(before) == []
    with pytest.raises(ptekit.PtekitError):
        ptekit.lower(Function(lambda x: x if x.sum() > 0 else -x), (randn(5),), backend)
    assert replaced_since(before) == []


def test_a_failure_inside_inductor_restores_the_targets_that_were_patched(monkeypatch):
    before = current_targets()
    patched = []

    def fail(*_, **__):
        patched.extend(replaced_since(before))
        raise ZeroDivisionError

    monkeypatch.setattr("torch._inductor.aot_compile", fail)
    with pytest.raises(ptekit.PtekitError, match="ZeroDivisionError"):
        ptekit.lower(Function(lambda x: x.cos() * 12), (randn(5),), "cuda")
    assert "torch.cuda:is_available" in patched
    assert replaced_since(before) == []
