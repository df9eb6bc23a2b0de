"""Agreement with Triton, the runtime and the host, and stopping."""

import io
import os
import re
import time

import pytest
from elftools.elf.elffile import ELFFile
from torch import nn

import ptekit
from ptekit.backends.cuda.compiling import cache, patches, symbols
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.targets import TARGETS
from ptekit.backends.cuda.tests.programs import libraries, lower
from ptekit.exir_ext.child_processes import workers
from ptekit.exir_ext.compilers import run
from ptekit.exir_ext.wheel import wheel_file
from ptekit.tests.support.models import Function, randn, seeded


def test_ptxas_gets_tritons_own_flags(monkeypatch):
    commands = []
    monkeypatch.setattr(patches, "run", lambda *command: commands.append(command) or run(*command))
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", "off")
    lower(Function(lambda x: x.sin() * 7), randn(5), targets="sm_80,sm_90")
    assert [("--regAllocOptLevel=2" in each, each[-4]) for each in commands] == [
        (True, "--gpu-name=sm_80"),
        (True, "--gpu-name=sm_90a"),
    ]


def test_the_runtimes_own_kernels_are_called_only_where_it_has_them():
    cuobjdump = wheel_file("triton", "triton/backends/nvidia/bin/cuobjdump")
    built = set(
        map(int, re.findall(r"sm_(\d+)\.cubin", run(cuobjdump, "-lelf", symbols.native_parts().libraries[2])))
    )
    # A cubin runs on the later GPUs of its own generation.
    assert [each.has_runtime_kernels for each in TARGETS] == [
        any(sm // 10 == each.sm // 10 and sm <= each.sm for sm in built) for each in TARGETS
    ]
    model, x = Function(lambda x: x.sort()[0]), (randn(2, 3000),)
    assert not ptekit.explain(model, x, "cuda").cpu_operators
    assert "only from sm_80 on" in ptekit.explain(model, x, "cuda", {"targets": "75,80"}).text(detailed=True)
    with pytest.raises(ptekit.PtekitError, match="sm_87 is a Jetson Orin, whose Arm host"):
        lower(model, *x, targets="sm_87")


def newest_libstdcxx(library):
    needs = ELFFile(io.BytesIO(library)).get_section_by_name(".gnu.version_r").iter_versions()
    names = (each.name for _, versions in needs for each in versions)
    return max(int(name.rpartition(".")[2]) for name in names if name.startswith("GLIBCXX_3.4."))


def test_a_library_needs_no_newer_libstdcxx_than_executorchs():
    (ours,) = libraries(lower(seeded(nn.Linear(40, 24)), randn(8, 40)))
    theirs = wheel_file("executorch", "executorch/lib/libexecutorch_kernels_optimized.so").read_bytes()
    assert newest_libstdcxx(ours) <= newest_libstdcxx(theirs)


def test_a_library_says_how_many_bytes_it_moves():
    (library,) = libraries(lower(seeded(nn.Linear(40, 24)), randn(8, 40)))
    assert Manifest.of(library).moved_bytes == 4 * (8 * 40 + 24 * 40 + 24 + 8 * 24)


def test_the_cache_drops_what_was_used_least_recently(tmp_path, monkeypatch):
    monkeypatch.setenv("PTEKIT_CUDA_CACHE", str(tmp_path))
    monkeypatch.setenv("PTEKIT_CUDA_CACHE_MB", "0.0035")
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    made = []
    for name in "abcadab":
        cache.cached("test", name, lambda name=name: made.append(name) or bytes(1000))
        # The clock of a file system can be coarse.
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert (
        "".join(made) == "abcdb" and len(list(tmp_path.iterdir())) == 4 and (tmp_path / "notes.txt").exists()
    )
    monkeypatch.setenv("PTEKIT_CUDA_CACHE_MB", "1 GB")
    with pytest.raises(ptekit.PtekitError, match="PTEKIT_CUDA_CACHE_MB must be a number"):
        cache.cached("test", "a", bytes)


def test_an_interrupt_kills_the_compilers_and_drops_the_jobs_that_wait(tmp_path):
    """Each of these would take an hour."""
    os.mkfifo(started := tmp_path / "started")
    with pytest.raises(KeyboardInterrupt), workers(1) as pool:
        running = pool.submit(run, "sh", "-c", "sleep 3600 & echo > started; wait", cwd=tmp_path)
        waiting = pool.submit(time.sleep, 3600)
        started.read_text()
        raise KeyboardInterrupt
    assert waiting.cancelled() and "failed with status -15" in str(running.exception())
