"""Exports Llama 3.2 1B's shapes from each kind of published checkpoint, and prints what a weight costs."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from ptekit.benchmarks.language_model import INT4_EXPORT, Cost, cost, print_growth, write_random_llama
from ptekit.tests.support import published

_LAYERS = (4, 16)


def write_gptq(model: Any, base: Path, folder: Path) -> Path:
    published.gptq(model, folder, group_size=128)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


def write_gguf(model: Any, _base: Path, folder: Path) -> Path:
    path = folder / "model.gguf"
    published.gguf_file(model, path, metadata={"llama.vocab_size": model.config.vocab_size})
    return path


def write_lora(model: Any, base: Path, folder: Path) -> Path:
    published.adapter(model, base, folder, target_modules="all-linear")
    return folder


_WRITERS = {"GPTQ": write_gptq, "GGUF": write_gguf, "LoRA": write_lora}


def cost_of_format(label: str, base: Path) -> Cost:
    """Stores the checkpoint `base` in a format, and exports it from there."""
    with tempfile.TemporaryDirectory() as scratch:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        checkpoint = _WRITERS[label](model, base, Path(scratch))
        del model
        return cost(Path(scratch, "model.pte"), *INT4_EXPORT, f"hf:{checkpoint}", "-o")


def main() -> None:
    costs_by_weights = {}
    for layers in _LAYERS:
        with tempfile.TemporaryDirectory() as base:
            weights = write_random_llama("1B", layers, Path(base))
            costs_by_weights[weights] = {label: cost_of_format(label, Path(base)) for label in _WRITERS}
        print(f"{weights / 1e6:.0f} million weights", costs_by_weights[weights], flush=True)
    print_growth(costs_by_weights)


if __name__ == "__main__":
    main()
