"""SmolLM2-135M in int4 beside stock's export of it, and how the export grows up to a billion weights."""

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
_MEASURED, _CALIBRATED_ON = ("objects", "execmodel"), ("compound", "specialnames")


def cost(output: Path, *command: object) -> dict[str, float]:
    """Of a whole process, on one thread."""
    start, settings = time.perf_counter(), {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen(
        [sys.executable, "-m", *map(str, command), output],
        env=os.environ | settings,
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


def logits_of_file(path: Path, text: str | None, rows: torch.Tensor) -> torch.Tensor:
    """In eager, on the file's own weights, and for every position."""
    task = trace_task_again(path, NAME, text)
    record = Records(PteFile.open(path)).quantization
    assert task and record
    methods = make_functional(task.programs)
    samples = samples_by_method(task.prepared.calibration, methods)
    compression = quantize(
        methods, ConfiguredBackend(BACKEND, BACKEND.options()), Recipe(**record.recipe), samples
    )
    assert compression and compression.digest == record.digest
    program, found = methods["forward"], list[torch.Tensor]()
    head = [node for node in program.graph.nodes if aten_op(node) is aten.linear.default][-1]
    last_row, every_row = first_input(head), dict[str, torch.Tensor]()

    def watch(node: Node, value: Any) -> Any:
        if node is head:
            found.append(value)
        if node is first_input(last_row):
            every_row["rows"] = value
        return every_row["rows"] if node is last_row else value

    for row in rows:
        evaluate(program, [row[None], torch.tensor([0])], watch)
    return torch.cat(found)


def logits_of_stocks_rounding(rows: torch.Tensor) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    config = IntxWeightOnlyConfig(
        vars(torch)["int4"], PerGroup(32), intx_choose_qparams_algorithm="hqq_scale_only"
    )
    quantize_(model, config, lambda module, _: isinstance(module, torch.nn.Linear | torch.nn.Embedding))
    return model(rows).logits


@torch.no_grad()
def beside_stock(folder: Path) -> None:
    text = "\n\n".join(topics[name] for name in _CALIBRATED_ON)
    (folder / "text.txt").write_text(text)
    commands = {
        "stock": ("ptekit.benchmarks.stock_decoder", NAME),
        "ptekit": (*_EXPORT, f"hf:{NAME}", "-o"),
        "calibrated": (*_EXPORT, f"hf:{NAME}", "--calibrate", folder / "text.txt", "-o"),
    }
    # Before this process grows, since a child's peak counts what it started from.
    costs = {label: cost(folder / f"{label}.pte", *command) for label, command in commands.items()}
    tokens = transformers.AutoTokenizer.from_pretrained(NAME).encode(
        "".join(topics[name] for name in _MEASURED)
    )
    rows = torch.tensor(tokens[:2048]).view(4, 512)
    exact = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)(
        rows
    ).logits.log_softmax(-1)
    for label, figures in costs.items():
        path, own_text = folder / f"{label}.pte", text if label == "calibrated" else None
        logits = logits_of_stocks_rounding(rows) if label == "stock" else logits_of_file(path, own_text, rows)
        divergence = float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())
        calls = len(gpu_calls(*vulkan_graphs(path.read_bytes())))
        print(label, json.dumps({**figures, "gpu_calls": calls, "kl": round(divergence, 3)}), flush=True)


def growth(folder: Path) -> None:
    """Llama 3.2 1B's shapes, with fewer layers and then all."""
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


if __name__ == "__main__":
    for part in (growth, beside_stock):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
