"""Times the bundle's problems against eager and autotuned PyTorch. With no GPU, prints static figures."""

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
from ptekit.backends.cuda.targets import WARP_SIZE, Target, parse_targets
from ptekit.benchmarks import cuda_problems
from ptekit.benchmarks.cuda_problems import Problem
from ptekit.exir_ext.pte.files import PteFile

# The goal for ptekit's time, as a multiple of autotuned PyTorch's.
_GOAL = 1.05
_WARMUP_RUNS = 3
_TIMED_RUNS = 50
_REGISTERS_PER_MULTIPROCESSOR = 65536
# A thread gets its registers in multiples of this.
_REGISTER_GRANULE = 8
_RESERVED_SHARED_BYTES_PER_BLOCK = 1024


def occupancy(kernel: KernelInfo, target: Target) -> float:
    """Returns the share of a multiprocessor's threads that a kernel can keep resident."""
    threads = WARP_SIZE * kernel.warps
    registers = threads * math.ceil(kernel.registers / _REGISTER_GRANULE) * _REGISTER_GRANULE
    shared_bytes = kernel.shared_bytes + _RESERVED_SHARED_BYTES_PER_BLOCK
    # No kernel has blocks so small that the limit on their number matters.
    blocks = min(
        target.threads_per_multiprocessor // threads,
        _REGISTERS_PER_MULTIPROCESSOR // registers,
        (target.shared_memory_per_block + _RESERVED_SHARED_BYTES_PER_BLOCK) // shared_bytes,
    )
    return blocks * threads / target.threads_per_multiprocessor


def print_static(chosen: Sequence[Problem], bundle: Path) -> None:
    """Prints a table of what the compiled libraries say of themselves. A single token's are in brackets."""
    print("| Problem | Launches | MB moved | Most registers | Least occupancy | Spills |")
    print("|---" * 6 + "|")
    for problem in chosen:
        manifests = _manifests(bundle / "programs" / f"{problem.name}.pte")
        first = next(iter(manifests.values()))
        registers = []
        occupancies = []
        spills = 0
        for target, manifest in manifests.items():
            registers.append(str(max(kernel.registers for kernel in manifest.kernels)))
            occupancies.append(f"{min(occupancy(kernel, target) for kernel in manifest.kernels):.0%}")
            spills += len([kernel for kernel in manifest.kernels if kernel.spilled_bytes])
        launches = str(sum(kernel.launches for kernel in first.kernels))
        megabytes = f"{first.moved_bytes / 1e6:.2f}"
        if first.token_bytes:
            launches += f" ({sum(kernel.token_launches for kernel in first.kernels)})"
            megabytes += f" ({first.token_bytes / 1e6:.2f})"
        cells = (
            problem.name,
            launches,
            megabytes,
            " / ".join(registers),
            " / ".join(occupancies),
            spills,
        )
        print(f"| {' | '.join(map(str, cells))} |")


def _manifests(path: Path) -> dict[Target, Manifest]:
    file = PteFile.open(path)
    (forward,) = (plan for plan in file.program.execution_plan if plan.name == "forward")
    (delegate,) = forward.delegates
    manifests = {}
    for variant in Payload.parse(file.payload(delegate)).variants:
        (target,) = parse_targets(variant.sm)
        manifest = Manifest.of(file.named_data[variant.key])
        assert manifest is not None
        manifests[target] = manifest
    return manifests


@torch.no_grad()
def pytorch_seconds(problem: Problem, device: torch.device, *, compiled: bool) -> list[float]:
    """Returns each call's median time, measured as the bundle's runner does, up to the last result."""
    torch.compiler.reset()
    module: Any = copy.deepcopy(problem.module).to(device)
    if compiled:
        # The runtime's CUDA graphs are off too, in the times that count towards the goal.
        module = torch.compile(module, mode="max-autotune-no-cudagraphs", dynamic=False)
    medians = []
    for call in problem.calls:
        inputs = [x.to(device) for x in call]
        seconds = []
        for _ in range(_WARMUP_RUNS + _TIMED_RUNS):
            start = time.perf_counter()
            module(*inputs)
            torch.get_device_module(device).synchronize()
            seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds[_WARMUP_RUNS:]))
    return medians


def print_times(chosen: Sequence[Problem], results: dict[str, Any], device: torch.device) -> None:
    # ptekit's programs have TF32 off too.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print("| Problem | Inputs | ptekit, µs | Over eager | Over autotuned |\n" + "|---" * 5 + "|")
    ratios = []
    by_name = {program["name"]: program for program in results["programs"]}
    for problem in chosen:
        # A decoder's calls are timed as a text runner makes them.
        result = by_name.get(f"{problem.name}.pte#decode") or by_name[f"{problem.name}.pte"]
        if not result["passed"]:
            print(f"| {problem.name} | failed: {result['fault']} | | | |")
            continue
        eager_times = pytorch_seconds(problem, device, compiled=False)
        tuned_times = pytorch_seconds(problem, device, compiled=True)
        for call, eager, tuned in zip(result["calls"], eager_times, tuned_times, strict=True):
            ours = statistics.median(call["seconds"])
            ratios.append(ours / tuned)
            figures = f"{ours * 1e6:.0f} | {ours / eager:.2f} | {ours / tuned:.2f}"
            print(f"| {problem.name} | {call['inputs']} | {figures} |")
            if call.get("replayed"):
                replayed = statistics.median(call["replayed"]["seconds"])
                figures = f"{replayed * 1e6:.0f} | {replayed / eager:.2f} | {replayed / tuned:.2f}"
                print(f"| {problem.name} | the same, as a CUDA graph | {figures} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"On {results['device']}: {mean:.2f} of the autotuned time, "
            f"at worst {max(ratios):.2f}. The aim is {_GOAL}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the problems whose names hold one of these")
    parser.add_argument(
        "--scale", type=int, default=1, choices=(1, 2, 4, 8, 16), help="multiplies their sizes"
    )
    arguments = parser.parse_args()
    chosen = list(cuda_problems.problems(arguments.scale))
    if arguments.names:
        chosen = [problem for problem in chosen if any(name in problem.name for name in arguments.names)]
    if not chosen:
        parser.error("no problem has such a name")
    has_gpu = torch.cuda.is_available()
    targets = "sm_{}{}".format(*torch.cuda.get_device_capability()) if has_gpu else cuda_problems.TARGETS
    with tempfile.TemporaryDirectory(prefix="ptekit-") as scratch:
        bundle = Path(scratch, "bundle")
        cuda_problems.write(chosen, bundle, targets)
        print(f"{'For' if has_gpu else 'There is no GPU here, so nothing is timed. For'} {targets}:")
        print_static(chosen, bundle)
        if has_gpu:
            command: list[str | Path] = [bundle / "check", "--json", "--runs", str(_TIMED_RUNS)]
            done = subprocess.run(command, stdout=subprocess.PIPE)
            print_times(chosen, json.loads(done.stdout), torch.device("cuda"))
            raise SystemExit(done.returncode)


if __name__ == "__main__":
    main()
