"""Compares SmolLM2-135M in int4 with ExecuTorch's export of it, and times exports of up to 1B weights."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.fx import Node
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

from ptekit.backends.vulkan import BACKEND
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
_EXPORT = ("ptekit", "export", "--task", "text-generation", "--quantize", "int4")
# The texts are chapters of Python's manual.
_EVALUATION_TOPICS = ("objects", "execmodel")
_CALIBRATION_TOPICS = ("compound", "specialnames")


def cost(output: Path, *command: object) -> dict[str, float]:
    """Runs `python -m COMMAND OUTPUT` on one thread, and returns its time, peak memory and file size."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", *map(str, command), output],
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return {
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "wall_s": round(time.perf_counter() - start, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
        "file_mb": round(output.stat().st_size / 1e6, 1),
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


@torch.no_grad()
def against_executorch(folder: Path) -> None:
    """Prints the cost, the GPU calls and the KL divergence from float32 of each exporter's file."""
    calibration_text = "\n\n".join(topics[name] for name in _CALIBRATION_TOPICS)
    (folder / "text.txt").write_text(calibration_text)
    commands = {
        "upstream": ("ptekit.benchmarks.executorch_decoder", NAME),
        "ptekit": (*_EXPORT, f"hf:{NAME}", "-o"),
        "calibrated": (*_EXPORT, f"hf:{NAME}", "--calibrate", folder / "text.txt", "-o"),
    }
    # Export before this process loads a model, since a child's peak memory includes what it inherits.
    costs = {label: cost(folder / f"{label}.pte", *command) for label, command in commands.items()}
    evaluation_text = "".join(topics[name] for name in _EVALUATION_TOPICS)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME).encode(evaluation_text)
    sequences = torch.tensor(tokens[:2048]).view(4, 512)
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    exact = reference(sequences).logits.log_softmax(-1)
    for label, figures in costs.items():
        path = folder / f"{label}.pte"
        if label == "upstream":
            logits = logits_of_upstream(sequences)
        else:
            logits = logits_of_file(path, calibration_text if label == "calibrated" else None, sequences)
        divergence = float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())
        calls = len(gpu_calls(*vulkan_graphs(path.read_bytes())))
        print(label, json.dumps({**figures, "gpu_calls": calls, "kl": round(divergence, 3)}), flush=True)


def growth(folder: Path) -> None:
    """Prints the cost of exporting Llama 3.2 1B's shapes, with 4, 8 and all 16 of its layers."""
    for layers in (4, 8, 16):
        sizes = {
            "vocab_size": 128_256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_key_value_heads": 8,
        }
        config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
        config.save_pretrained(folder)
        with torch.device("meta"):
            weights = transformers.LlamaForCausalLM(config).num_parameters()
        figures = cost(
            folder / "large.pte", *_EXPORT, f"hf:{folder}", "--random-weights", "--tokenizer", NAME, "-o"
        )
        print(f"{weights / 1e6:.0f} million weights", json.dumps(figures), flush=True)


def main() -> None:
    """Runs the parts that the command line names, or both."""
    chosen = sys.argv[1:]
    for part in (growth, against_executorch):
        if not chosen or part.__name__ in chosen:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))


if __name__ == "__main__":
    main()
