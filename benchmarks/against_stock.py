"""Compares ptekit with ExecuTorch's own Vulkan exporter: what an export costs, and what it gives."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ptekit
from ptekit.backends.vulkan import BACKEND
from ptekit.benchmarks import subjects
from ptekit.exir_ext.program.runtime import RuntimeFailure, RuntimeProcess
from ptekit.frontend.verification.comparison import Tolerance

OURS, STANDARD, STOCK, CACHED = "ptekit", "ptekit, standard flow", "stock", "stock, patterns cached"
# What is compared: a title, the figure, the two ways, and the unit.
ROWS = (
    ("Lowering, CPU s", "lowering", OURS, STOCK, 1),
    ("The same, with stock's patterns cached", "lowering", OURS, CACHED, 1),
    ("Partition and preprocess in the standard flow, CPU s", "backend", STANDARD, STOCK, 1),
    ("The same, with stock's patterns cached", "backend", STANDARD, CACHED, 1),
    ("GPU calls", "calls", OURS, STOCK, 1),
    ("Activations, MB", "activations", OURS, STOCK, 1e6),
    ("Run time, ms", "run", OURS, STOCK, 1e-3),
    ("Peak memory above the loaded model, MB", "memory", OURS, STOCK, 1e6),
)
Figures = dict[str, float]


def export(way: str, name: str, path: Path) -> Figures:
    command = [sys.executable, "-m", "ptekit.benchmarks.one_export", way, name, str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"{way} cannot export {name}: {done.stderr.strip().splitlines()[-1][:200]}")
        return {}
    facts = [each.facts for each in ptekit.inspect(path).methods[0].delegates if each.facts]
    counts = {
        "calls": sum(len(each.calls) for each in facts),
        "activations": sum(each.working_bytes for each in facts),
    }
    return json.loads(done.stdout.splitlines()[-1]) | counts


def run_times(name: str, files: dict[str, Path], rounds: int) -> dict[str, float]:
    """Programs take turns, so that a change in the machine's load falls on both. Each is checked first."""
    if not (runtime := BACKEND.find_runtime()):
        return {}
    times: dict[str, list[float]] = {}
    with RuntimeProcess([runtime]) as process:
        for way, path in list(files.items()) * rounds:
            inputs, expected = torch.load(path.with_suffix(".pt"))
            is_first = way not in times
            if not (times.setdefault(way, []) or is_first):
                continue
            try:
                (outputs,), seconds = process.time(path, ("forward", inputs))
            except RuntimeFailure as failure:
                print(f"{way}'s {name} does not run: {' '.join(str(failure).split())[:200]}")
                continue
            if is_first:
                print(
                    f"{way}'s {name} is within {Tolerance(0, 0).compare(outputs, expected)[0]:.0e} of eager"
                )
            times[way].append(seconds)
    return {way: min(seconds) for way, seconds in times.items() if seconds}


def measure(name: str, folder: Path, rounds: int) -> dict[str, Figures]:
    files = {way: folder / f"{number}.pte" for number, way in enumerate((OURS, STOCK, STANDARD, CACHED))}
    figures = {way: export(way, name, path) for way, path in files.items()}
    for way, seconds in run_times(
        name, {way: files[way] for way in (OURS, STOCK) if figures[way]}, rounds
    ).items():
        figures[way]["run"] = seconds
    return figures


def print_table(results: dict[str, dict[str, Figures]]) -> None:
    def line(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    line("ptekit / stock", "Mean ratio", "Worst", *results)
    line(*["---"] * (len(results) + 3))
    for title, figure, ours, theirs, unit in ROWS:
        pairs = [[figures[way].get(figure) for way in (ours, theirs)] for figures in results.values()]
        ratios = [first / second for first, second in pairs if first and second]
        summary = (
            [f"{value:.3g}" for value in (statistics.geometric_mean(ratios), max(ratios))]
            if ratios
            else ["", ""]
        )
        line(title, *summary, *(" / ".join(_number(value, unit) for value in pair) for pair in pairs))


def _number(value: float | None, unit: float) -> str:
    if value is None:
        return "none"
    return f"{value / unit:.0f}" if value / unit >= 100 else f"{value / unit:.3g}"


def whole_command(folder: Path) -> None:
    command = [sys.executable, "-m", "ptekit", "export", "timm:resnet18.a1_in1k", "-o", str(folder / "m.pte")]
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    print(
        f"ptekit export timm:resnet18.a1_in1k, from process start to exit: {statistics.median(seconds):.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=subjects.NAMES, help="also timm:, torchvision: or hf: names"
    )
    parser.add_argument("--rounds", type=int, default=6, help="turns that each program takes on the runtime")
    arguments = parser.parse_args()
    if not BACKEND.find_runtime():
        print("PTEKIT_VULKAN_RUNTIME is not set, so no program is run")
    with tempfile.TemporaryDirectory() as scratch:
        print_table({name: measure(name, Path(scratch), arguments.rounds) for name in arguments.models})
        whole_command(Path(scratch))


if __name__ == "__main__":
    main()
