"""Compares ptekit with ExecuTorch's Vulkan exporter ("upstream"): the export's cost, and its result."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ptekit
from ptekit.benchmarks import subjects

# The exporters, by the names that one_export.py takes.
OURS = "ptekit"
STANDARD_FLOW = "ptekit, standard flow"
UPSTREAM = "upstream"
UPSTREAM_CACHED = "upstream, patterns cached"

# The measurements of one export, by name.
Figures = dict[str, float]


class Row(NamedTuple):
    """A row of the table, which compares one figure between two exporters."""

    title: str
    figure: str
    ours: str = OURS
    theirs: str = UPSTREAM
    # The figure is divided by this for display.
    unit: float = 1


ROWS = (
    Row("Lowering, CPU s", "lowering"),
    Row("The same, with upstream's patterns cached", "lowering", theirs=UPSTREAM_CACHED),
    Row("Partition and preprocess in the standard flow, CPU s", "backend", ours=STANDARD_FLOW),
    Row("The same, with upstream's patterns cached", "backend", ours=STANDARD_FLOW, theirs=UPSTREAM_CACHED),
    Row("GPU calls", "calls"),
    Row("Activations, MB", "activations", unit=1e6),
    Row("Activations read and written, MB", "moved", unit=1e6),
    Row("Peak memory above the loaded model, MB", "memory", unit=1e6),
)
_COMMAND_REPEATS = 5
_UPSTREAM_SCRIPT = """
import sys, timm, torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import to_edge_transform_and_lower
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
program = torch.export.export(model, (torch.randn(1, 3, 224, 224),))
to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()]).to_executorch().save(sys.argv[1])
"""


def export(exporter: str, name: str, path: Path) -> Figures:
    """Exports a model to `path` in a new process. Returns its figures, or none if the export fails."""
    command = [sys.executable, "-m", "ptekit.benchmarks.one_export", exporter, name, str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"{exporter} cannot export {name}: {done.stderr.strip().splitlines()[-1][:200]}")
        return {}
    delegates = [delegate.facts for delegate in ptekit.inspect(path).methods[0].delegates if delegate.facts]
    loads = [call.load for facts in delegates for call in facts.calls if call.load]
    between_calls = sum(load.moved_bytes for load in loads)
    counts = {
        "moved": between_calls + sum(load.scratch_bytes for load in loads),
        "copies": sum(load.moved_bytes for load in loads if load.is_copy) / between_calls,
        "calls": sum(len(facts.calls) for facts in delegates),
        "activations": sum(facts.working_bytes for facts in delegates),
    }
    return json.loads(done.stdout.splitlines()[-1]) | counts


def measure(name: str, folder: Path) -> dict[str, Figures]:
    """Returns a model's figures under each exporter."""
    exporters = (OURS, UPSTREAM, STANDARD_FLOW, UPSTREAM_CACHED)
    return {
        exporter: export(exporter, name, folder / f"{number}.pte")
        for number, exporter in enumerate(exporters)
    }


def print_table(results: dict[str, dict[str, Figures]]) -> None:
    """Prints the table of `results`, which holds the figures by model and then by exporter."""

    def print_row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    header = ["ptekit / upstream", "Mean ratio", "Worst", *results]
    print_row(*header)
    print_row(*["---"] * len(header))
    for row in ROWS:
        pairs = [
            (figures[row.ours].get(row.figure), figures[row.theirs].get(row.figure))
            for figures in results.values()
        ]
        ratios = [ours / theirs for ours, theirs in pairs if ours and theirs]
        mean = f"{statistics.geometric_mean(ratios):.3g}" if ratios else ""
        worst = f"{max(ratios):.3g}" if ratios else ""
        cells = [f"{_number(ours, row.unit)} / {_number(theirs, row.unit)}" for ours, theirs in pairs]
        print_row(row.title, mean, worst, *cells)
    shares = [
        f"{figures[OURS].get('copies', 0):.0%} / {figures[UPSTREAM].get('copies', 0):.0%}"
        for figures in results.values()
    ]
    print_row("Pure copies, of the bytes between calls", "", "", *shares)


def _number(value: float | None, unit: float) -> str:
    if value is None:
        return "none"
    return f"{value / unit:.0f}" if value / unit >= 100 else f"{value / unit:.3g}"


def time_commands(folder: Path) -> None:
    """Prints the median time of whole commands. They alternate, so that a busy spell slows all of them."""
    program = str(folder / "m.pte")
    ptekit_command = [sys.executable, "-m", "ptekit"]
    commands = {
        "upstream's script": [sys.executable, "-c", _UPSTREAM_SCRIPT, str(folder / "upstream.pte")],
        "ptekit export": [*ptekit_command, "export", "timm:resnet18.a1_in1k", "-o", program],
        "ptekit inspect": [*ptekit_command, "inspect", program],
        "ptekit kernels": [*ptekit_command, "kernels", program],
        "ptekit backends": [*ptekit_command, "backends"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(_COMMAND_REPEATS):
        for name, command in commands.items():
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
            time_commands(Path(scratch))
        else:
            print_table({name: measure(name, Path(scratch)) for name in arguments.models})


if __name__ == "__main__":
    main()
