"""Times tuned programs against upstream's, on the real Vulkan runtime and whichever driver it finds."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

import ptekit
from ptekit.benchmarks import against_executorch, subjects
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.profiling.findings import Comparison
from ptekit.frontend.profiling.measuring import TimingSettings, compare
from ptekit.frontend.tuning.candidates import find_problems
from ptekit.frontend.tuning.tuning import runtime_to_time, tune_here


def measure(name: str, folder: Path, budget: float) -> float | None:
    """Tunes a model and prints its row. Returns its time over upstream's, or None if upstream's fails."""
    stem = name.replace(":", "/").rpartition("/")[2]
    upstream, untuned, tuned = (folder / f"{stem}.{kind}.pte" for kind in ("upstream", "untuned", "tuned"))
    if not upstream.exists():
        against_executorch.export(against_executorch.UPSTREAM, name, upstream)
    model, inputs = subjects.load(name)
    program = torch.export.export(model, inputs)
    problems = find_problems("vulkan", lambda options: ptekit.lower(program, options=options))
    table = tune_here(problems, "vulkan", {}, budget).as_dict()
    tuned.with_suffix(".json").write_text(json.dumps(table, indent=1))
    ptekit.lower(program).save(untuned)
    ptekit.lower(program, options={"tuning": table}).save(tuned)
    with torch.no_grad(), ptekit.load(tuned) as loaded:
        difference = Tolerance(0, 0).compare(loaded(*inputs), model(*inputs))
    error = difference.fault if difference.error is None else f"{difference.error:.0e}"
    changed = sum(entry["form"] != "rule" for entry in table["problems"].values())
    try:
        baseline = "upstream"
        comparison = compare([upstream, tuned], TimingSettings(runs=10))
    except ptekit.PtekitError:
        baseline = "untuned"
        comparison = compare([untuned, tuned], TimingSettings(runs=4, budget_seconds=15))
    timings = _timing_cells(comparison)
    print(f"| {name} | {changed} of {len(problems)} | {error} | {baseline} | {timings} |", flush=True)
    return comparison.time_ratio if baseline == "upstream" else None


def _timing_cells(comparison: Comparison) -> str:
    theirs, ours = (statistics.median(profile.run_seconds) * 1e3 for profile in comparison.profiles)
    turns = len(comparison.profiles[0].run_seconds)
    return f"{ours:.0f} / {theirs:.0f} | {comparison.time_ratio:.2f} ± {comparison.doubt:.0%} | {turns}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=subjects.NAMES, help="also timm:, torchvision: or hf: names"
    )
    parser.add_argument("--budget", type=float, default=300, help="seconds of tuning for each model")
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse upstream's")
    arguments = parser.parse_args()
    runtime_to_time("vulkan")
    print("| Model | Problems changed | Error | Baseline | Tuned / baseline, ms | Ratio | Turns |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        results = [measure(name, folder, arguments.budget) for name in arguments.models]
    ratios = [ratio for ratio in results if ratio]
    if ratios:
        print(f"Against upstream: mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
