"""Times tuned programs beside stock's, on the real Vulkan runtime and whichever driver it finds."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

import ptekit
from ptekit.benchmarks import against_stock, subjects
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.profiling.findings import Comparison
from ptekit.frontend.profiling.measuring import Plan, compare
from ptekit.frontend.tuning.candidates import find_problems
from ptekit.frontend.tuning.tuning import runtime_to_time, tune_here


def measure(name: str, folder: Path, budget: float) -> float | None:
    """Prints a row, and gives the ratio to stock, if its program runs."""
    stem = name.replace(":", "/").rpartition("/")[2]
    stock, plain, tuned = (folder / f"{stem}.{way}.pte" for way in ("stock", "plain", "tuned"))
    if not stock.exists():
        against_stock.export(against_stock.STOCK, name, stock)
    model, inputs = subjects.load(name)
    program = torch.export.export(model, inputs)
    problems = find_problems("vulkan", lambda options: ptekit.lower(program, options=options))
    table = tune_here(problems, "vulkan", {}, budget).as_dict()
    tuned.with_suffix(".json").write_text(json.dumps(table, indent=1))
    ptekit.lower(program).save(plain)
    ptekit.lower(program, options={"tuning": table}).save(tuned)
    with torch.no_grad(), ptekit.load(tuned) as loaded:
        difference = Tolerance(0, 0).compare(loaded(*inputs), model(*inputs))
    error = difference.fault if difference.error is None else f"{difference.error:.0e}"
    changed = sum(each["form"] != "rule" for each in table["problems"].values())
    try:
        found, baseline = compare([stock, tuned], Plan(runs=10)), "stock"
    except ptekit.PtekitError:
        found, baseline = compare([plain, tuned], Plan(runs=4, budget_seconds=15)), "untuned"
    print(f"| {name} | {changed} of {len(problems)} | {error} | {baseline} | {_cells(found)} |", flush=True)
    return found.time_ratio if baseline == "stock" else None


def _cells(found: Comparison) -> str:
    theirs, ours = (statistics.median(each.run_seconds) * 1e3 for each in found.profiles)
    turns = len(found.profiles[0].run_seconds)
    return f"{ours:.0f} / {theirs:.0f} | {found.time_ratio:.2f} ± {found.doubt:.0%} | {turns}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=subjects.NAMES, help="also timm:, torchvision: or hf: names"
    )
    parser.add_argument("--budget", type=float, default=300, help="seconds of tuning for each model")
    parser.add_argument("--folder", type=Path, help="keep the files here, and use stock's again")
    arguments = parser.parse_args()
    runtime_to_time("vulkan")
    print(
        "| Model | Problems changed | Error | Baseline | Tuned / baseline, ms | Ratio | Turns |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [
            measure(name, arguments.folder or Path(scratch), arguments.budget) for name in arguments.models
        ]
    if against := list(filter(None, ratios)):
        print(f"Against stock: mean {statistics.geometric_mean(against):.2f}, worst {max(against):.2f}")


if __name__ == "__main__":
    main()
