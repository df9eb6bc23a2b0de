"""Measures what splitting tensors to fit a phone costs, in bytes moved and in error on the real runtime."""

import argparse
import math
import sys
import time

import torch
from torch.export import ExportedProgram

import ptekit
from ptekit.backends.vulkan import BACKEND
from ptekit.backends.vulkan.ir import Tensor, Weight
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels.movement import EMBEDDING, GATHER, PREPACK, SLICE
from ptekit.benchmarks import subjects
from ptekit.benchmarks.large_models import LARGE
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.real_runtime import RealRuntime

# A target whose limits are so high that nothing is split for it.
_UNLIMITED = "roomy@1000000/1000000/1000000000000/2147483647+FLOAT16"


def bytes_moved(buffer: bytes) -> int:
    """Returns the bytes of every GPU call's results, operands and weights."""
    calls = [call for graph in vulkan_graphs(buffer) for call in graph.calls if call.name != PREPACK]
    total = 0
    for call in calls:
        written = sum(map(footprint, call.tensor_results))
        if call.name in (SLICE, GATHER, EMBEDDING):
            # A call that only selects elements reads as much as it writes.
            read = written
        else:
            read = sum(footprint(x) for x in call.reads() if isinstance(x, Tensor))
            read += sum(math.prod(x.shape) * x.dtype.itemsize for x in call.reads() if isinstance(x, Weight))
        total += written + read
    return total


def overhead(program: ExportedProgram, buffer: bytes, options: dict[str, bool]) -> str:
    """Returns how many more bytes `buffer` moves than the unsplit program does, as a percentage."""
    unsplit = ptekit.lower(program, options={**options, "targets": _UNLIMITED}).buffer
    return f"{bytes_moved(buffer) / bytes_moved(unsplit) - 1:+.1%}"


@torch.no_grad()
def print_large_rows(name: str, run: RealRuntime) -> None:
    torch.manual_seed(0)
    model, inputs = LARGE[name]()
    program = torch.export.export(model.eval(), inputs)
    expected = model(*inputs)
    for dtype in ("float32", "float16"):
        options = {"force_fp16": dtype == "float16"}
        start = time.process_time()
        lowered = ptekit.lower(program, options=options)
        seconds = time.process_time() - start
        report = lowered.report
        error = (run(lowered.buffer, [inputs])[0][0] - expected).abs().max() / expected.abs().max()
        cells = (
            f"{name}, {dtype}",
            len(report.partitions),
            len(report.cpu_operators),
            sum(len(gpu_calls(graph)) for graph in vulkan_graphs(lowered.buffer)),
            overhead(program, lowered.buffer, options),
            f"{len(lowered.buffer) / 1e6:.1f}",
            f"{seconds:.1f}",
            f"{error:.0e}",
            report.needs.rows()["fits"] if report.needs else "",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*LARGE, *subjects.NAMES])
    parser.add_argument("--target", default="adreno6", help="the GPU whose limits the runtime emulates")
    settings = parser.parse_args()
    if not (BACKEND.find_runtime() and BACKEND.targets):
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    runtime = BACKEND.targets.runtime_as(settings.target)
    run = RealRuntime(lambda: runtime)
    print(
        "| Model | Partitions | CPU operators | GPU calls | Bytes moved | MB | Lowering, s | Error | Fits |"
    )
    for name in settings.models:
        if name in LARGE:
            print_large_rows(name, run)
        else:
            program = torch.export.export(*subjects.load(name))
            print(f"{name}: bytes moved {overhead(program, ptekit.lower(program).buffer, {})}", flush=True)


if __name__ == "__main__":
    main()
