"""The cache, the patches, and the choice of tiles."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.device_interface import get_interface_for_device
from torch._inductor import config
from torch._inductor.codegen import common
from triton.runtime import driver

import ptekit
from ptekit.backends.cuda.compiling import cache, device_code, host
from ptekit.backends.cuda.inductor import declared_gpu
from ptekit.backends.cuda.inductor.fake_tensors import FakeTensors
from ptekit.backends.cuda.targets import TARGETS
from ptekit.backends.cuda.tests.programs import check, kernels, lower
from ptekit.backends.cuda.tuning import selection
from ptekit.backends.cuda.tuning.tiles import Tile, TilingProblem, ranked_tiles
from ptekit.exir_ext.verdict import Refusal
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.processes import python

TOKENS = torch.tensor([[1, 5, 2]])


def model(seed=0):
    """Returns a model whose embedding compiles to an assertion, which holds a file's name."""
    return seeded(nn.Sequential(nn.Embedding(9, 20), nn.Linear(20, 7), nn.Softmax(-1)), seed)


def digest(folder):
    files = lower(model(), TOKENS, dynamic=[{1: 8}]).save(folder / "m.pte")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@pytest.mark.extended
def test_bytes_depend_on_no_process_directory_cache_or_setting(tmp_path):
    with config.patch({"max_autotune": True, "epilogue_fusion": False}):
        cold = digest(tmp_path)
    assert digest(tmp_path) == cold
    other = python(
        os.path.abspath(__file__),
        cwd=tmp_path,
        PYTHONHASHSEED="7",
        PTEKIT_CUDA_CACHE="off",
        TMPDIR=str(tmp_path),
    )
    assert other.stdout.splitlines()[-1:] == [cold], other.stderr


def test_new_weights_compile_nothing(monkeypatch):
    lower(model(), TOKENS, dynamic=[{1: 8}])
    for module, name in ((device_code, "generate"), (host, "interface_object")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("something was compiled"))
    check(model(seed=1), (TOKENS,), dynamic=[{1: 8}])
    with pytest.raises(pytest.fail.Exception):
        lower(model(), TOKENS, dynamic=[{1: 9}])


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"]
)
def test_a_damaged_entry_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", str(tmp_path))
    cache.cached("test", 1, lambda: b"first")
    assert cache.cached("test", 1, lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("test", 1, lambda: b"third") == b"third"
    assert cache.cached("test", 1, lambda: b"fourth") == b"third"


def test_parallel_writers_and_an_unwritable_cache_do_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", str(tmp_path))
    content = bytes(1 << 20)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda number: cache.cached("test", number % 4, lambda: content), range(64))) == {
            content
        }
    entries = list(tmp_path.iterdir())
    assert len(entries) == 4
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", str(entries[0] / "below a file"))
    assert cache.cached("test", 5, lambda: b"made") == b"made"


def state_of_the_process():
    common.init_backend_registration()
    flags = (
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.fp32_precision,
        torch.backends.cudnn.allow_tf32,
    )
    return (
        dict(os.environ),
        config.get_config_copy(),
        flags,
        torch.cuda.get_device_properties,
        get_interface_for_device("cuda"),
        dict(common.device_codegens),
        driver._active,
        torch.backends.cuda.flash_sdp_enabled(),
    )


def test_an_export_leaves_the_process_as_it_was_even_if_it_fails(monkeypatch):
    before = state_of_the_process()
    lower(Function(lambda x: x.cos() * 3), randn(5))
    assert state_of_the_process() == before
    with monkeypatch.context() as patch:
        patch.setattr(torch._inductor, "aot_compile", lambda *_, **__: 1 / 0)
        with pytest.raises(
            ptekit.PtekitError, match=r"cannot compile a partition for sm_80.*ZeroDivisionError"
        ):
            lower(Function(lambda x: x.cos() * 4), randn(5))
    assert state_of_the_process() == before
    assert not torch.utils._triton.has_triton() or torch.cuda.is_available()


def test_a_patch_whose_target_has_moved_is_named(monkeypatch):
    before = state_of_the_process()
    with monkeypatch.context() as patch:
        patch.delattr("torch._inductor.graph.is_same_tensor")
        with pytest.raises(
            ptekit.PtekitError,
            match=r"this release of torch: it has no torch\._inductor\.graph:is_same_tensor",
        ):
            lower(Function(lambda x: x.cos() * 5), randn(5))
    monkeypatch.setitem(declared_gpu.RELEASES, "triton", "2.0.")
    with pytest.raises(
        ptekit.PtekitError, match=r"internals of torch 2\.15\.x.*triton 3\.9\.\d+ is installed"
    ):
        lower(Function(lambda x: x.cos() * 5), randn(5))
    assert state_of_the_process() == before


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ptekit.PtekitError, match=r"needs g\+\+: install it"):
        lower(Function(lambda x: x + 1), randn(5))


@pytest.mark.parametrize(
    "assume", [lambda size: size < 6, lambda size: size % 2 == 1, lambda size: size == 5]
)
def test_an_assumption_about_a_dynamic_size_is_refused(assume):
    (shape,) = (
        node.meta["val"].shape
        for node in export(nn.ReLU(), randn(5), dynamic=[{0: 9}]).graph.find_nodes(op="placeholder")
    )
    fakes = FakeTensors([shape])
    (size,) = fakes.tensor(shape, torch.float32).shape
    assert size * size < 100
    fakes.require_no_assumptions()
    assert assume(size)
    with pytest.raises(Refusal, match="dynamic size"):
        fakes.require_no_assumptions()


@settings(max_examples=200, derandomize=True, database=None)
@given(
    st.lists(st.integers(1, 5000), min_size=4, max_size=4), st.sampled_from([2, 4]), st.sampled_from(TARGETS)
)
def test_every_tile_of_a_matmul_fits_its_problem_and_shared_memory(sizes, itemsize, target):
    problem = TilingProblem(*sizes, itemsize)
    for tile in ranked_tiles(problem, target):
        assert (tile.m + tile.n) * tile.k * tile.stages * itemsize <= target.shared_memory_budget
        assert all(
            16 <= extent < max(17, 2 * size)
            for extent, size in zip((tile.m, tile.n, tile.k), sizes[1:], strict=True)
        )


def test_a_large_problem_gets_a_large_tile_and_a_small_one_many_blocks():
    assert ranked_tiles(TilingProblem(1, 4096, 4096, 4096, 2), TARGETS[1])[0] == Tile(128, 128, 32, warps=8)
    assert ranked_tiles(TilingProblem(1, 256, 256, 4096, 2), TARGETS[1])[0] == Tile(32, 32, 32)


@pytest.mark.parametrize("has_other_tile", [True, False])
@pytest.mark.extended
def test_a_tile_that_spills_is_replaced_or_reported(has_other_tile, monkeypatch):
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", "off")
    monkeypatch.setattr(
        cache, "_unsaved", {name: kept for name, kept in cache._unsaved.items() if "library" not in name}
    )
    # The first tile gives each thread 128 results, and as many operands again.
    offered = [Tile(64, 64, 32, warps=1, stages=1), *[Tile(16, 16, 16)] * has_other_tile]
    monkeypatch.setattr(selection, "ranked_tiles", lambda *_: offered)
    lowered = check(Function(torch.mm), (randn(64, 64), randn(64, 64, seed=1)))
    (kernel,) = kernels(lowered)
    assert (kernel.warps, kernel.spilled_bytes == 0) == (offered[-1].warps, has_other_tile)
    assert ["spills" in warning for warning in lowered.report.warnings] == [True] * (not has_other_tile)


if __name__ == "__main__":
    from pathlib import Path

    print(digest(Path()))
