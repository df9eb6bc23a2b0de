"""The cache key covers every source file, and is the same however ptekit is installed."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import ptekit
from ptekit.backends.cuda.compiling import cache
from ptekit.backends.cuda.compiling.sources import source_digest


@pytest.fixture
def installed(tmp_path):
    """Returns a copy of the hashed packages, as a wheel would install them."""
    not_in_a_wheel = shutil.ignore_patterns("tests", "BUILD.bazel", "__pycache__")
    for package in ("backends/cuda", "exir_ext"):
        shutil.copytree(
            Path(ptekit.__file__).parent / package, tmp_path / "wheel" / package, ignore=not_in_a_wheel
        )
    return tmp_path / "wheel"


def append_to(path, text="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def test_editing_adding_or_moving_a_file_changes_the_digest(installed):
    digests = [source_digest(installed)]
    existing = (
        "backends/cuda/options.py",
        "backends/cuda/projections/launching.py",
        "backends/cuda/compiling/include/library.h",
        "backends/cuda/simulator/driver.cpp",
        "exir_ext/encodings/packed.py",
    )
    assert all((installed / path).exists() for path in existing)
    for path in (*existing, "backends/cuda/new/deeper/kernel.cuh"):
        append_to(installed / path)
        digests.append(source_digest(installed))
    (installed / "backends/cuda/new").rename(installed / "backends/cuda/newer")
    digests.append(source_digest(installed))
    assert len(set(digests)) == len(digests)


def test_a_wheel_a_checkout_and_runfiles_have_one_digest(installed, tmp_path):
    expected = source_digest()
    assert source_digest(installed) == expected

    runfiles = tmp_path / "runfiles"
    shutil.copytree(installed, runfiles, copy_function=lambda source, link: Path(link).symlink_to(source))
    (runfiles / "backends/cuda/compiling/include/__init__.py").touch()
    assert source_digest(runfiles) == expected

    for path in ("BUILD.bazel", "tests/new_test.py", "tuning/__pycache__/tiles.pyc", ".backend.py.swp"):
        append_to(installed / "backends/cuda" / path)
    assert source_digest(installed) == expected


def test_an_entry_is_rebuilt_after_a_nested_file_is_edited(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "source_digest", partial(source_digest, installed))
    # A process hashes its sources once, so each call here stands for a new process.
    monkeypatch.setattr(cache, "_toolchain_key", cache._toolchain_key.__wrapped__)
    cache.cached("test", 1, lambda: b"first")
    assert cache.cached("test", 1, lambda: b"second") == b"first"
    append_to(installed / "backends/cuda/inductor/settings.py")
    assert cache.cached("test", 1, lambda: b"third") == b"third"
