"""Times ptekit's own stages at 1,000 and at 10,000 nodes, and exports over 2 GiB of weights."""

import gc
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unittest import mock

import torch

import ptekit
from ptekit.exir_ext.checks.finding import InputChecks
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.export.delegation import delegate_directly, make_functional
from ptekit.frontend.export.stages import Pipeline

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# Each step adds two nodes to the graph. It takes the latest value and the model's input.
GRAPHS: dict[str, tuple[torch.dtype, Step]] = {
    "all supported": (torch.float32, lambda y, x: y.sin() + x),
    "alternating": (torch.float32, lambda y, x: y.sin().atan()),
    "int64": (torch.int64, lambda y, x: y * 3 - x),
}


class Chain(torch.nn.Module):
    def __init__(self, step: Step, nodes: int) -> None:
        super().__init__()
        self.step = step
        self.nodes = nodes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for _ in range(self.nodes // 2):
            y = self.step(y, x)
        return y


def delegation_seconds(dtype: torch.dtype, step: Step, nodes: int, repeats: int) -> float:
    """Returns the median CPU time to put a chain's delegates in place, without ExecuTorch's passes."""
    program = torch.export.export(Chain(step, nodes), (torch.ones(4, 8, dtype=dtype),))
    backend = load_backend("vulkan")
    kernels = cache(KernelLibrary.shipped)
    # Load the kernel library before the clock starts.
    kernels()
    seconds = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        with mock.patch("ptekit.frontend.export.delegation.to_edge_dialect", lambda delegated: delegated):
            functional = make_functional({"forward": program})
            checks = InputChecks(functional, wanted=True)
            pipeline = Pipeline(None, {None: [ConfiguredBackend(backend, backend.options())]})
            delegate_directly(functional, pipeline, kernels, checks, Report())
        seconds.append(time.process_time() - start)
    return statistics.median(seconds)


def _peak_kib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def export_large_model() -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(36)))
    loaded_kib = _peak_kib()
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        (path,) = ptekit.lower(model, (torch.randn(1, 4096),)).save(Path(scratch, "large.pte"))
        seconds = time.perf_counter() - start
        extra_mib = (_peak_kib() - loaded_kib) // 1024
        size = ptekit.inspect(path).size_bytes
    print(f"{size / 2**30:.2f} GiB exported in {seconds:.0f} s, with {extra_mib} MiB above the loaded model")


def main() -> None:
    # A first export pays for the lazy imports.
    ptekit.lower(torch.nn.ReLU(), (torch.ones(1),))
    export_large_model()
    for name, (dtype, step) in GRAPHS.items():
        small = delegation_seconds(dtype, step, nodes=1000, repeats=5)
        large = delegation_seconds(dtype, step, nodes=10_000, repeats=3)
        print(f"{name}: {small:.2f} s, then {large:.2f} s: {large / small:.1f} times", flush=True)


if __name__ == "__main__":
    main()
