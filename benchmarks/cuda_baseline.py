"""Times the bundle's problems beside PyTorch, eager and autotuned. With no GPU: static figures."""

import argparse
import copy
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ptekit.backends.cuda.payload.format import Payload
from ptekit.backends.cuda.payload.manifest import KernelInfo, Manifest
from ptekit.backends.cuda.targets import Target, parse_targets
from ptekit.benchmarks import cuda_problems
from ptekit.benchmarks.cuda_problems import Problem
from ptekit.exir_ext.pte.files import PteFile

_AIM, _RUNS = 1.05, 50
# Of a multiprocessor, and for each block. No kernel has blocks so small that their number is the limit.
_REGISTERS, _RESERVED_SHARED_BYTES = 65536, 1024


def occupancy(kernel: KernelInfo, target: Target) -> float:
    """The share of a multiprocessor's threads that this kernel can keep resident."""
    threads = 32 * kernel.warps
    blocks = min(
        target.threads_per_multiprocessor // threads,
        # A thread gets them in eights.
        _REGISTERS // (threads * math.ceil(kernel.registers / 8) * 8),
        (target.shared_memory_per_block + _RESERVED_SHARED_BYTES)
        // (kernel.shared_bytes + _RESERVED_SHARED_BYTES),
    )
    return blocks * threads / target.threads_per_multiprocessor


def print_static(chosen: Sequence[Problem], bundle: Path) -> None:
    print(
        "| Problem | Launches | MB moved | Most registers | Least occupancy | Spills |\n" + "|---" * 6 + "|"
    )
    for problem in chosen:
        manifests = _manifests(bundle / "programs" / f"{problem.name}.pte")
        first = next(iter(manifests.values()))
        cells = (
            problem.name,
            sum(kernel.launches for kernel in first.kernels),
            f"{first.moved_bytes / 1e6:.2f}",
            " / ".join(str(max(kernel.registers for kernel in each.kernels)) for each in manifests.values()),
            " / ".join(
                f"{min(occupancy(kernel, target) for kernel in each.kernels):.0%}"
                for target, each in manifests.items()
            ),
            sum(kernel.spilled_bytes > 0 for each in manifests.values() for kernel in each.kernels),
        )
        print(f"| {' | '.join(map(str, cells))} |")


def _manifests(path: Path) -> dict[Target, Any]:
    file = PteFile.open(path)
    (delegate,) = (each for plan in file.program.execution_plan for each in plan.delegates)
    variants = Payload.parse(file.payload(delegate)).variants
    return {parse_targets(each.sm)[0]: Manifest.of(file.named_data[each.key]) for each in variants}


@torch.no_grad()
def pytorch_seconds(problem: Problem, device: torch.device, *, compiled: bool) -> list[float]:
    """The median for each call, timed as the bundle's runner does: up to the device's last result."""
    torch.compiler.reset()
    module: Any = copy.deepcopy(problem.module).to(device)
    if compiled:
        # The runtime's CUDA graphs are off too.
        module = torch.compile(module, mode="max-autotune-no-cudagraphs", dynamic=False)
    medians = []
    for call in problem.calls:
        inputs, seconds = [x.to(device) for x in call], []
        for _ in range(3 + _RUNS):
            start = time.perf_counter()
            module(*inputs)
            torch.get_device_module(device).synchronize()
            seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds[3:]))
    return medians


def print_times(chosen: Sequence[Problem], results: dict[str, Any], device: torch.device) -> None:
    # As in our programs.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print("| Problem | Inputs | ptekit, µs | Over eager | Over autotuned |\n" + "|---" * 5 + "|")
    ratios = []
    for problem, result in zip(chosen, results["programs"], strict=True):
        if not result["passed"]:
            print(f"| {problem.name} | failed: {result['fault']} | | | |")
            continue
        others = (pytorch_seconds(problem, device, compiled=compiled) for compiled in (False, True))
        for call, eager, tuned in zip(result["calls"], *others, strict=True):
            ratios.append((ours := statistics.median(call["seconds"])) / tuned)
            figures = f"{ours * 1e6:.0f} | {ours / eager:.2f} | {ratios[-1]:.2f}"
            print(f"| {problem.name} | {call['inputs']} | {figures} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"On {results['device']}: {mean:.2f} of the autotuned time, "
            f"at worst {max(ratios):.2f}. The aim is {_AIM}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the problems whose names hold one of these")
    parser.add_argument(
        "--scale", type=int, default=1, choices=(1, 2, 4, 8, 16), help="multiplies their sizes"
    )
    arguments = parser.parse_args()
    chosen = [
        each
        for each in cuda_problems.problems(arguments.scale)
        if any(name in each.name for name in arguments.names or [""])
    ]
    if not chosen:
        parser.error("no problem has such a name")
    has_gpu = torch.cuda.is_available()
    targets = "sm_{}{}".format(*torch.cuda.get_device_capability()) if has_gpu else cuda_problems.TARGETS
    with tempfile.TemporaryDirectory(prefix="ptekit-") as scratch:
        cuda_problems.write(chosen, bundle := Path(scratch, "bundle"), targets)
        print(f"{'For' if has_gpu else 'There is no GPU here, so nothing is timed. For'} {targets}:")
        print_static(chosen, bundle)
        if has_gpu:
            done = subprocess.run([bundle / "check", "--json", "--runs", str(_RUNS)], stdout=subprocess.PIPE)
            print_times(chosen, json.loads(done.stdout), torch.device("cuda"))
            raise SystemExit(done.returncode)


if __name__ == "__main__":
    main()
