"""`ptekit new-backend`, as its user meets it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder

import ptekit
from ptekit.frontend.discovery import load_backend
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.processes import python

CONFIG = Path("pyproject.toml").absolute()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "backends").mkdir()
    (tmp_path / "backends/BUILD.bazel").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A new plug-in's folder. Its wheel is installed on the path, as pip would install it."""
    (home := tmp_path / "my home").mkdir()
    monkeypatch.chdir(home)
    result_of("new-backend", "my_npu", "--plugin")
    project = home / "my_npu"
    (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    (metadata,) = site.glob("*.dist-info")
    (metadata / "direct_url.json").write_text(json.dumps({"url": project.as_uri(), "dir_info": {}}))
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.chdir(project)
    yield project
    for module in [name for name in sys.modules if name.startswith("my_npu_backend")]:
        del sys.modules[module]


def export(*flags):
    return result_of("export", "tests/model.py:model", "--backend", "my_npu", "--require-full", *flags)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_plug_in_verifies_as_soon_as_it_is_installed(project, monkeypatch):
    assert "interpreter" in export("--verify", "-o", "m.pte")["verification"]["runner"]
    assert all(source.is_file() for source in load_backend("my_npu").native_parts().sources)
    with pytest.raises(ValueError, match="payload is cut short"):
        load_backend("my_npu").run_payload(b"1 0\n", {}, [])
    monkeypatch.setenv("PTEKIT_MY_NPU_RUNTIME", "absent.so")
    assert_refused("PTEKIT_MY_NPU_RUNTIME is set to absent.so", "verify", "m.pte", "tests/model.py:model")


@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake")
@pytest.mark.extended
def test_a_plug_ins_delegate_builds_and_passes_its_tests(project):
    run("cmake", "-B", "build", f"-DPython3_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=None")
    run("cmake", "--build", "build")
    assert load_backend("my_npu").find_runtime().libraries == (str(project / "build/libmy_npu_delegate.so"),)
    export("--weights-file", "--samples", "samples.ptd", "-o", "m.pte")
    run("build/delegate_test", "m.pte", "m.ptd", "samples.ptd")
    # The last call gives way to blanks, which leaves a payload of whole lines.
    program = Path("m.pte").read_bytes()
    Path("cut.pte").write_bytes(re.sub(rb"\nsin .*\nend", lambda end: b" " * len(end[0]), program))
    with pytest.raises(ptekit.PtekitError, match="payload is cut short"), ptekit.load("cut.pte") as cut:
        cut(torch.ones(2, 3, 8))
    tested = python("-m", "pytest", "-k", "not no_reuse and not default and not conformance")
    assert tested.returncode == 0, tested.stdout + tested.stderr


@pytest.mark.parametrize("name", ["a", "a_name_of_20_letters"])
def test_a_sibling_passes_ruff_whatever_its_name(checkout, name):
    assert f"backends/{name}/runtime/delegate.cpp" in result_of("new-backend", name)["files"]
    for command in (["check"], ["format", "--diff"]):
        run(sys.executable, "-m", "ruff", *command, "--no-cache", f"--config={CONFIG}", "backends")


@pytest.mark.parametrize("flags", [[], ["--plugin"]], ids=["sibling", "plug-in"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../up", "lower-case letters"),
        ("my-npu", "single underscores"),
        ("vulkan_", "single underscores"),
        ("n" * 21, "up to 20"),
        ("class", "reserved word"),
        ("demo", "a backend named demo already"),
        ("openvino", "has a delegate named openvino already"),
        ("mine", "mine exists already"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_lost(checkout, flags, name, cause):
    for folder in ("mine", "backends/mine"):
        Path(folder).mkdir()
        Path(folder, "notes.txt").touch()
    before = sorted(checkout.rglob("*"))
    assert_refused(cause, "new-backend", name, *flags)
    assert sorted(checkout.rglob("*")) == before


@pytest.mark.parametrize(("name", "taken"), [("torch", "torch"), ("json", "json"), ("acme", "acme_backend")])
def test_a_plug_in_hides_no_python_package(tmp_path, monkeypatch, name, taken):
    (tmp_path / "acme_backend.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert_refused(f"a Python package named {taken} already", "new-backend", name, "--plugin")


def test_a_sibling_needs_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused("at the root of a ptekit checkout, or add --plugin", "new-backend", "npu")
