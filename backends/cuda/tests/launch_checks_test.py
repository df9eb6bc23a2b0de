"""The simulator fails the launches that a GPU would, and a file refuses a bad index before any launch."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from torch import nn

import ptekit
from ptekit.backends.cuda.payload.manifest import MANIFEST_SYMBOL, KernelInfo, Manifest
from ptekit.backends.cuda.simulator.limits import LaunchShape, require_aligned, require_launchable
from ptekit.backends.cuda.tests.programs import kernels, libraries, lower
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.models import Function, randn

KIB = 1024
KERNEL = KernelInfo("k", "", "k", {}, {}, warps=4, shared_bytes=0, registers=32, spilled_bytes=0)


def launch(grid=(1, 1, 1), threads=None, given=None, allowed=48 * KIB, **changes):
    kernel = replace(KERNEL, **changes)
    shared_bytes = kernel.shared_bytes if given is None else given
    require_launchable(kernel, LaunchShape(grid, (threads or 32 * kernel.warps, 1, 1), shared_bytes, allowed))


@pytest.mark.parametrize(
    ("within", "beyond", "message"),
    [
        ({"grid": (2**31 - 1, 1, 1)}, {"grid": (2**31, 1, 1)}, "no GPU takes the grid"),
        ({"grid": (1, 65535, 65535)}, {"grid": (1, 65536, 1)}, "no GPU takes the grid"),
        ({"grid": (1, 1, 1)}, {"grid": (1, 1, 0)}, "no GPU takes the grid"),
        ({"warps": 32}, {"warps": 64}, "a block of 2048 threads"),
        ({"threads": 128}, {"threads": 64}, "compiled for 4 warps"),
        ({"registers": 255}, {"registers": 256}, "256 registers for each of 128 threads"),
        ({"warps": 32, "registers": 64}, {"warps": 32, "registers": 65}, "65 registers for each of 1024"),
        ({"shared_bytes": 512}, {"shared_bytes": 512, "given": 256}, "uses 512 bytes of shared memory"),
        ({"shared_bytes": 48 * KIB}, {"shared_bytes": 49 * KIB}, "needs cuFuncSetAttribute"),
        (
            {"shared_bytes": 64 * KIB, "allowed": 64 * KIB},
            {"shared_bytes": 65 * KIB, "allowed": 64 * KIB},
            "needs cuFuncSetAttribute",
        ),
    ],
)
def test_a_launch_passes_at_a_limit_and_fails_beyond_it(within, beyond, message):
    launch(**within)
    with pytest.raises(ptekit.PtekitError, match=message):
        launch(**beyond)


def test_an_argument_must_be_as_aligned_as_triton_assumed():
    kernel = replace(KERNEL, divisors={"pointer": 16, "stride": 16})
    require_aligned(kernel, {"pointer": 0x7F10, "stride": 48, "rows": 3})
    with pytest.raises(ptekit.PtekitError, match="pointer to be a multiple of 16, and the remainder is 4"):
        require_aligned(kernel, {"pointer": 0x7F14, "stride": 48, "rows": 3})
    with pytest.raises(ptekit.PtekitError, match="stride to be a multiple of 16"):
        require_aligned(kernel, {"pointer": 0x7F10, "stride": 40, "rows": 3})


def with_kernel_changed(lowered, **changes):
    """Returns the bytes of a program whose manifest says something else of its only kernel."""
    (manifest,) = map(Manifest.of, libraries(lowered))
    (kernel,) = manifest.kernels
    changed = replace(manifest, kernels=[replace(kernel, **changes)])
    old = manifest.to_json()
    # Leaving out the spaces makes room for longer values.
    new = json.dumps({MANIFEST_SYMBOL: asdict(changed)}, separators=(",", ":")).encode()
    assert len(new) < len(old) and old in lowered.buffer
    return lowered.buffer.replace(old, new.ljust(len(old), b"\0"))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"divisors": {"in_ptr0": 16, "xnumel": 16}},
            "xnumel to be a multiple of 16, and the remainder is 5",
        ),
        ({"registers": 300}, "no GPU has 300 registers"),
        ({"shared_bytes": 64}, "uses 64 bytes of shared memory, and was given 0"),
    ],
)
def test_the_runtime_fails_on_such_a_launch(changes, message):
    lowered = lower(Function(lambda x: x.sin() * 7), randn(5))
    assert kernels(lowered)[0].divisors == {"in_ptr0": 16, "out_ptr0": 16}
    with pytest.raises(ptekit.PtekitError, match=message):
        cuda_simulator(with_kernel_changed(lowered, **changes), [(randn(5),)])


def lookups():
    def look_up(m, token, position, index, number):
        m.rows.index_copy_(0, position, m.table(token))
        torch._assert_async((number.exp() < 100).all(), "the number is too large")
        return m.rows.gather(0, index[None]), m.rows[index + 2], m.rows[number.abs().long()]

    return Function(look_up, table=nn.Embedding(10, 16), rows=torch.zeros(8, 16))


GOOD = {
    "token": torch.tensor([9]),
    "position": torch.tensor([7]),
    "index": torch.tensor([5]),
    "number": torch.tensor([1.5]),
}


def inputs(**changes):
    return list((GOOD | {name: torch.tensor([value]) for name, value in changes.items()}).values())


def test_a_bad_index_or_position_is_refused_before_any_launch():
    with cuda_simulator.loaded_for_results(lower(lookups(), *inputs())) as call:
        launches = call(*inputs()).launches
        assert launches
        for name, value in [("token", 10), ("token", -1), ("position", 8), ("position", -1), ("index", 6)]:
            with pytest.raises(CallRejected):
                call(*inputs(**{name: value}))
            # Anything that the refused call launched would be listed here too.
            assert call(*inputs()).launches == launches

        # An index or a condition that the GPU computes is checked after the launches, and no kernel asserts.
        for number in (-8.5, 5.0):
            with pytest.raises(CallRejected):
                call(*inputs(number=number))
            assert call(*inputs()).launches == [*launches, *launches]


@pytest.mark.extended
def test_without_the_files_checks_a_bad_index_trips_a_device_assertion():
    lowered = lower(nn.Embedding(10, 16), GOOD["token"], check_inputs=False)
    with pytest.raises(ptekit.PtekitError, match="would end the CUDA context: index out of bounds"):
        cuda_simulator(lowered, [(torch.tensor([10]),)])
