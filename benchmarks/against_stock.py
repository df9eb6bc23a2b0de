"""Compares ptekit with ExecuTorch's own Vulkan exporter: what an export costs, and what it gives."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ptekit
from ptekit.benchmarks import subjects

OURS, STANDARD, STOCK, CACHED = "ptekit", "ptekit, standard flow", "stock", "stock, patterns cached"
# What is compared: a title, the figure, the two ways, and the unit.
ROWS = (
    ("Lowering, CPU s", "lowering", OURS, STOCK, 1),
    ("The same, with stock's patterns cached", "lowering", OURS, CACHED, 1),
    ("Partition and preprocess in the standard flow, CPU s", "backend", STANDARD, STOCK, 1),
    ("The same, with stock's patterns cached", "backend", STANDARD, CACHED, 1),
    ("GPU calls", "calls", OURS, STOCK, 1),
    ("Activations, MB", "activations", OURS, STOCK, 1e6),
    ("Activations read and written, MB", "moved", OURS, STOCK, 1e6),
    ("Peak memory above the loaded model, MB", "memory", OURS, STOCK, 1e6),
)
Figures = dict[str, float]
_STOCK_SCRIPT = """
import sys, timm, torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import to_edge_transform_and_lower
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
program = torch.export.export(model, (torch.randn(1, 3, 224, 224),))
to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()]).to_executorch().save(sys.argv[1])
"""


def export(way: str, name: str, path: Path) -> Figures:
    command = [sys.executable, "-m", "ptekit.benchmarks.one_export", way, name, str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"{way} cannot export {name}: {done.stderr.strip().splitlines()[-1][:200]}")
        return {}
    facts = [each.facts for each in ptekit.inspect(path).methods[0].delegates if each.facts]
    loads = [call.load for each in facts for call in each.calls if call.load]
    between_calls = sum(load.moved_bytes for load in loads)
    counts = {
        "moved": between_calls + sum(load.scratch_bytes for load in loads),
        "copies": sum(load.moved_bytes for load in loads if load.is_copy) / between_calls,
        "calls": sum(len(each.calls) for each in facts),
        "activations": sum(each.working_bytes for each in facts),
    }
    return json.loads(done.stdout.splitlines()[-1]) | counts


def measure(name: str, folder: Path) -> dict[str, Figures]:
    ways = (OURS, STOCK, STANDARD, CACHED)
    return {way: export(way, name, folder / f"{number}.pte") for number, way in enumerate(ways)}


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
    shares = (
        [f"{figures[way].get('copies', 0):.0%}" for way in (OURS, STOCK)] for figures in results.values()
    )
    line("Pure copies, of the bytes between calls", "", "", *map(" / ".join, shares))


def _number(value: float | None, unit: float) -> str:
    if value is None:
        return "none"
    return f"{value / unit:.0f}" if value / unit >= 100 else f"{value / unit:.3g}"


def whole_commands(folder: Path) -> None:
    """They take turns."""
    program, ptekit_command = str(folder / "m.pte"), [sys.executable, "-m", "ptekit"]
    commands = {
        "stock's script": [sys.executable, "-c", _STOCK_SCRIPT, str(folder / "stock.pte")],
        "ptekit export": [*ptekit_command, "export", "timm:resnet18.a1_in1k", "-o", program],
        "ptekit inspect": [*ptekit_command, "inspect", program],
        "ptekit kernels": [*ptekit_command, "kernels", program],
        "ptekit backends": [*ptekit_command, "backends"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * 5:
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name}, on ResNet-18, from process start to exit: {statistics.median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=subjects.NAMES, help="also timm:, torchvision: or hf: names"
    )
    parser.add_argument("--start-up", action="store_true", help="only time whole commands")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.start_up:
            whole_commands(Path(scratch))
        else:
            print_table({name: measure(name, Path(scratch)) for name in arguments.models})


if __name__ == "__main__":
    main()
