"""Compares int4 exports of SmolLM2-135M with ExecuTorch's and llama.cpp's, and times larger ones."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import torch
import transformers
from torch.fx import Node
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

from ptekit.backends.vulkan import BACKEND
from ptekit.benchmarks import process_cost
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.quantization.calibration import samples_by_method
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.frontend.export.delegation import make_functional
from ptekit.frontend.export.quantizing import quantize
from ptekit.frontend.records.reader import Records
from ptekit.frontend.verification.tasks import trace_task_again
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT4_EXPORT = ("ptekit", "export", "--task", "text-generation", "--quantize", "int4")
_EXPORTERS = ("upstream", "ptekit", "calibrated", "llama.cpp")
_CHECKPOINT_FILES = ["config.json", "model.safetensors", "tokenizer*.json"]
# The texts are chapters of Python's manual.
_EVALUATION_TOPICS = ("objects", "execmodel")
_CALIBRATION_TOPICS = ("compound", "specialnames")
# These exporters take minutes, so they run once.
_SLOW_EXPORTERS = ("upstream", "calibrated")

Cost = dict[str, float]


def cost(output: Path, *command: object) -> Cost:
    """Runs `python -m COMMAND OUTPUT` on one thread, and returns its time, peak memory and file size."""
    return _measured(output, sys.executable, "-m", *command, output)


def _environment() -> dict[str, str]:
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}


def _measured(output: Path, *command: object) -> Cost:
    measuring = [sys.executable, "-P", process_cost.__file__, *map(str, command)]
    printed = subprocess.run(measuring, env=_environment(), stdout=subprocess.PIPE, check=True).stdout
    return {**json.loads(printed), "file_mb": round(output.stat().st_size / 1e6, 1)}


def median_costs(exports: Mapping[str, Callable[[], Cost]], runs: int) -> dict[str, Cost]:
    """Runs the exports in turn `runs` times, and returns the run of each that has the median CPU time."""
    rounds = [{label: export() for label, export in exports.items()} for _ in range(runs)]
    return {
        label: sorted((each[label] for each in rounds), key=itemgetter("cpu_s"))[runs // 2]
        for label in exports
    }


def logits_of_file(path: Path, calibration_text: str | None, sequences: torch.Tensor) -> torch.Tensor:
    """Returns the logits at every position, computed in eager on the file's quantized weights."""
    task = trace_task_again(path, NAME, calibration_text)
    record = Records(PteFile.open(path)).quantization
    assert task and record
    methods = make_functional(task.programs)
    samples = samples_by_method(task.prepared.calibration, methods)
    stages = dict.fromkeys(methods, ConfiguredBackend(BACKEND, BACKEND.options()))
    compression = quantize(methods, stages, Recipe(**record.recipe), samples)
    assert compression and compression.digest == record.digest
    program = methods["forward"]
    head = [node for node in program.graph.nodes if aten_op(node) is aten.linear.default][-1]
    # The program gives its head only the last position. Bypassing that call gives it all of them.
    last_position = first_input(head)
    all_positions = first_input(last_position)
    hidden_states = None
    logits: list[torch.Tensor] = []

    def watch(node: Node, value: Any) -> Any:
        nonlocal hidden_states
        if node is head:
            logits.append(value)
        if node is all_positions:
            hidden_states = value
        return hidden_states if node is last_position else value

    for sequence in sequences:
        evaluate(program, [sequence[None], torch.tensor([0])], watch)
    return torch.cat(logits)


def logits_of_upstream(sequences: torch.Tensor) -> torch.Tensor:
    """Returns the logits in eager, with the weights quantized as ExecuTorch's exporter quantizes them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    config = IntxWeightOnlyConfig(
        vars(torch)["int4"], PerGroup(32), intx_choose_qparams_algorithm="hqq_scale_only"
    )
    quantize_(model, config, lambda module, _: isinstance(module, torch.nn.Linear | torch.nn.Embedding))
    return model(sequences).logits


def logits_of_gguf(path: Path, sequences: torch.Tensor) -> torch.Tensor:
    """Returns the logits in eager, on the weights that transformers dequantizes from a GGUF file."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    return model(sequences).logits


def cost_of_llama_cpp(checkpoint: Path, output: Path, converter: Path) -> Cost:
    """Converts a checkpoint to bfloat16 GGUF, and then quantizes every matrix to Q4_0 on one thread."""
    converted = output.with_suffix(".bf16")
    steps = [
        _measured(converted, sys.executable, converter, checkpoint, "--outtype=bf16", "--outfile", converted),
        _measured(output, "llama-quantize", "--pure", converted, output, "Q4_0", 1),
    ]
    converted.unlink()
    times = {name: round(sum(step[name] for step in steps), 1) for name in ("cpu_s", "wall_s")}
    return {**steps[-1], **times, "peak_mb": max(step["peak_mb"] for step in steps)}


@torch.no_grad()
def compare(exporters: Sequence[str], folder: Path, converter: Path, runs: int) -> None:
    """Prints the cost, the GPU calls and the KL divergence from float32 of each exporter's SmolLM2."""
    calibration_text = "\n\n".join(topics[name] for name in _CALIBRATION_TOPICS)
    (folder / "text.txt").write_text(calibration_text)
    commands = {
        "upstream": ("ptekit.benchmarks.executorch_decoder", NAME),
        "ptekit": (*INT4_EXPORT, f"hf:{NAME}", "-o"),
        "calibrated": (*INT4_EXPORT, f"hf:{NAME}", "--calibrate", folder / "text.txt", "-o"),
    }
    paths = {label: folder / (f"{label}.pte" if label in commands else "q4.gguf") for label in exporters}
    checkpoint = Path(huggingface_hub.snapshot_download(NAME, allow_patterns=_CHECKPOINT_FILES))
    exports = {
        label: partial(cost, paths[label], *commands[label])
        if label in commands
        else partial(cost_of_llama_cpp, checkpoint, paths[label], converter)
        for label in exporters
    }
    costs = {label: exports.pop(label)() for label in _SLOW_EXPORTERS if label in exports}
    costs |= median_costs(exports, runs)
    evaluation_text = "".join(topics[name] for name in _EVALUATION_TOPICS)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME).encode(evaluation_text)
    sequences = torch.tensor(tokens[:2048]).view(4, 512)
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    exact = reference(sequences).logits.log_softmax(-1)
    for label, figures in costs.items():
        path = paths[label]
        if label == "upstream":
            logits = logits_of_upstream(sequences)
        elif label == "llama.cpp":
            logits = logits_of_gguf(path, sequences)
        else:
            logits = logits_of_file(path, calibration_text if label == "calibrated" else None, sequences)
        figures["kl"] = round(float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean()), 3)
        if label in commands:
            figures["gpu_calls"] = len(gpu_calls(*vulkan_graphs(path.read_bytes())))
        print(label, json.dumps(figures), flush=True)


def write_random_llama(shapes: str, layers: int, checkpoint: Path) -> int:
    """Writes a checkpoint with a tokenizer, and returns its number of weights."""
    writer = ("ptekit.benchmarks.llama_checkpoints", shapes, str(layers), checkpoint)
    subprocess.run([sys.executable, "-m", *writer], env=_environment(), check=True)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(checkpoint)
    index = json.loads((checkpoint / "model.safetensors.index.json").read_text())
    return index["metadata"]["total_parameters"]


def grow(
    shapes: str, layers: int, folder: Path, converter: Path | None, runs: int
) -> tuple[int, dict[str, Cost]]:
    """Exports a Llama's shapes from a random bfloat16 checkpoint, and returns its weights and the costs."""
    checkpoint = folder / "checkpoint"
    weights = write_random_llama(shapes, layers, checkpoint)
    exports = {"ptekit": partial(cost, folder / "large.pte", *INT4_EXPORT, f"hf:{checkpoint}", "-o")}
    if converter:
        exports["llama.cpp"] = partial(cost_of_llama_cpp, checkpoint, folder / "q4.gguf", converter)
    costs = median_costs(exports, runs)
    for label, figures in costs.items():
        print(f"{weights / 1e6:.0f} million weights", label, json.dumps(figures), flush=True)
    return weights, costs


def print_growth(costs_by_weights: Mapping[int, Mapping[str, Cost]]) -> None:
    """Prints what each further weight costs, from the smallest model to the largest."""
    fewest = min(costs_by_weights)
    most = max(costs_by_weights)
    for label, small in costs_by_weights[fewest].items():
        large = costs_by_weights[most][label]
        nanoseconds = (large["cpu_s"] - small["cpu_s"]) * 1e9 / (most - fewest)
        memory = (large["peak_mb"] - small["peak_mb"]) * 1e6 / (most - fewest)
        print(f"each further weight {label} {nanoseconds:.1f} ns, {memory:.2f} bytes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exporters", nargs="*", choices=_EXPORTERS, default=_EXPORTERS[:-1])
    parser.add_argument("--shapes", nargs="*", metavar="{1B,8B}:LAYERS", default=["1B:4", "1B:16"])
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--runs", type=int, default=1, help="report the median of so many runs")
    arguments = parser.parse_args()
    if "llama.cpp" in arguments.exporters and not arguments.converter:
        parser.error("llama.cpp needs --converter, and llama-quantize on the path")
    costs_by_weights = {}
    for entry in arguments.shapes:
        shapes, _, layers = entry.partition(":")
        with tempfile.TemporaryDirectory() as scratch:
            weights, costs = grow(shapes, int(layers), Path(scratch), arguments.converter, arguments.runs)
        costs_by_weights[weights] = costs
    if len(costs_by_weights) > 1:
        print_growth(costs_by_weights)
    if arguments.exporters:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments.exporters, Path(scratch), arguments.converter, arguments.runs)


if __name__ == "__main__":
    main()
